// Every op as a plain, checked struct. A back end is only called if some result has an element.
//
// The comment on each struct gives its FFI signature. A released one may grow, by optional
// attributes, dtypes, ranks, and operands that an optional attribute announces. It still accepts
// every call that it ever accepted, with the same meaning.
#pragma once

// Lists.cmake writes this. It includes the headers of this folder, and defines
// JAX_DEVOPS_FOR_EACH_OP(X) as X(struct, name in the target) for each op.
#include "op_list.inc"
