"""The ROCm libraries that the plugin links: our stand-in for HIP, and stubs of the others."""

import hashlib
import re
import subprocess
from pathlib import Path

from tests import native

_HIP = "libamdhip64.so.7"
_VENDOR_LIBRARY = re.compile(r"NEEDED.*\[(lib(?:amd|roc|rccl|hip|hsa|MIOpen).*)\]")
_VENDOR_SYMBOL = re.compile(r"(__)?hip|roc|miopen|nccl|rsmi|amdsmi|hsa|numa|drm|amdgpu|_Z.*hipblas")
# The plugin makes these calls when it starts, whatever a program needs.
_SUCCEEDS = re.compile(
    r"__hip(Unr|R)egister|rocprofiler_force_configure|rocblas_(create|destroy|set)"
    r"|hipblasLt(Create|Destroy)|miopen(CreateWithStream|Destroy$)"
)
_TEXT = '"no ROCm library is emulated but HIP"'


def _output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def _symbols(which, *libraries):
    names = _output("nm", "--dynamic", "--format=just-symbols", which, *libraries).split()
    return {name.partition("@")[0] for name in names}


def _stub(name):
    if _SUCCEEDS.match(name):
        return f"int {name}(void) {{ return 0; }}"
    if name in ("rsmi_status_string", "amdsmi_status_code_to_string"):
        return f"int {name}(int status, const char** text) {{ *text = {_TEXT}; return 0; }}"
    if re.search("String$|_string$|LastError", name):
        return f"const char* {name}(void) {{ return {_TEXT}; }}"
    return f'int {name}(void) {{ fputs("{name} is not emulated\\n", stderr); return 1; }}'


def build(python):
    """The folder of the libraries that the plugin of this Python needs."""
    site = Path(
        _output(python, "-c", "import sysconfig; print(sysconfig.get_path('platlib'))").strip()
    )
    plugins = sorted(site.glob("jax_plugins/xla_rocm*/*.so"))
    if not plugins:
        raise SystemExit(f"{python} has no ROCm plugin; install jax[rocm7-local]")
    hip = native.build("amd") / _HIP
    wanted = _symbols("--undefined-only", *plugins, *site.glob("jax_rocm*_plugin/*.so"))
    missing = filter(_VENDOR_SYMBOL.match, wanted - _symbols("--defined-only", hip))
    source = "\n".join(["#include <stdio.h>", *map(_stub, sorted(missing))])
    names = sorted(set(_VENDOR_LIBRARY.findall(_output("readelf", "-d", *plugins))) - {_HIP})

    folder = hip.parent / f"rocm-{hashlib.sha256(f'{names}{source}'.encode()).hexdigest()[:12]}"
    if not (folder / _HIP).exists():
        folder.mkdir(exist_ok=True)
        _output("cc", "-fPIC", "-c", "-x", "c", "-", "-o", folder / "stubs.o", input=source)
        for name in names:
            _output("cc", "-shared", f"-Wl,-soname,{name}", "stubs.o", "-o", name, cwd=folder)
        (folder / _HIP).symlink_to(hip)
    return folder
