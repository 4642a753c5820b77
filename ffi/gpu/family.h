#pragma once

namespace jax_devops::gpu {

// GPUs that share a wave size and matrix instructions. RDNA 2 has none of the latter.
enum class Family { kCdna, kRdna2, kRdna3, kRdna4, kNvidia };

}  // namespace jax_devops::gpu
