// All that the probes need of HIP. They share nothing with the library's kernels.
#pragma once

#define KERNEL extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, 128))) void
#define DEVICE __attribute__((device, always_inline)) inline
#define SHARED __attribute__((shared))

DEVICE int Thread() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE int Index() { return __builtin_amdgcn_workgroup_id_x() * 128 + Thread(); }

DEVICE void Barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
