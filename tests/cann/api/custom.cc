// mx_driving's libcust_opapi.so.
#include "device/operator.h"

using namespace npu;

OPERATOR(BorderAlign, PlanBorderAlign(input, rois, pooled_size, out), const Tensor* input,
         const Tensor* rois, int64_t pooled_size, const Tensor* out)
