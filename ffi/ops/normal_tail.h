// The tail of the normal distribution, from which kernels compute gelu_exact. For x >= 0,
//   P(Z > x) = exp(-x^2 / 2) * t * series(1 - 2 * kCenter * t),  with t = 1 / (x + kCenter).
// Unlike 1 - erf, this keeps its relative accuracy until it underflows.
#pragma once

namespace jax_devops::ops {

inline constexpr double kNormalPeak = 0.398942280401432678;  // 1 / sqrt(2 * pi)

// The series start at the highest power, and are interpolated at the Chebyshev points.
template <class T>
struct NormalTail;

// Within 2e-8 up to x = 14.
template <>
struct NormalTail<float> {
  static constexpr float kCenter = 4;
  static constexpr float kSeries[] = {
      -0.000120184401f, 0.00020126173f, 0.00157231788f, -0.0035261837f, -0.0075292507f,
      0.0604066887f,    -0.186522685f,  0.387136684f,   -0.607896618f,  0.755285138f};
};

// Within 3e-17 up to x = 39.
template <>
struct NormalTail<double> {
  static constexpr double kCenter = 6;
  static constexpr double kSeries[] = {
      2.705449663797788e-09,   9.219267258361066e-11,  -3.7811039740751345e-08,
      1.275584335653004e-08,   3.0482400419138447e-07, -4.3577613504932496e-07,
      -1.7965827563569255e-06, 6.800543159426857e-06,  1.0745924733200878e-06,
      -6.475370570084876e-05,  0.00018136059315872918, 3.287045300873762e-05,
      -0.0021316052225278694,  0.010029820572770708,   -0.03098531550819179,
      0.07517191567509253,     -0.15268023206435666,   0.26797424584136903,
      -0.41390358577559627,    0.5689688918147889,     -0.7010090295908655,
      0.7773517718933621};
};

}  // namespace jax_devops::ops
