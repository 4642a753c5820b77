// The whole SIMD layer.
#pragma once

#include "cpu/kernels/simd/math.h"
#include "cpu/kernels/simd/memory.h"
#include "cpu/kernels/simd/shuffle.h"
