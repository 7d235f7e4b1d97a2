// Scales for integer weights. Mapping a group's extremes to the outermost codes wastes levels on
// outliers, so several tighter ranges are tried, each refitted by least squares.
#pragma once

#include "core/matrix.h"

namespace moekern {

template <Element kElement>
class IntegerSearch {
 public:
  MOEKERN_INLINE explicit IntegerSearch(bool symmetric) : symmetric_(symmetric) {}

  // Show every value of the group to `bound`, then every value to `try_ranges`.
  MOEKERN_INLINE void bound(const float* values, int count) {
    int low = ordered(low_), high = ordered(high_);
    for (int i = 0; i < count; ++i) {
      low = lesser(low, ordered(values[i]));
      high = greater(high, ordered(values[i]));
    }
    low_ = unordered(low), high_ = unordered(high);
  }

  // `values` is padded with anything to a multiple of kLanes.
  MOEKERN_INLINE void try_ranges(const float* values, int count) {
    if (!searchable()) return;
    // In these units the extremes lie on the outermost codes, so no sum can overflow.
    const float origin = centre(), unit = 1 / step();
    MOEKERN_ROLLED_ON_GPU
    for (int c = 0; c < kCandidates; ++c) {
      const float zoom = 1 + (c - kWider) * kZoomStep;
      Sums<float[kLanes]> lanes = {};
      MOEKERN_ROLLED_ON_GPU
      for (int first = 0; first < count; first += kLanes) {
        for (int i = 0; i < kLanes; ++i) {
          const float weight = first + i < count ? 1 : 0;
          const float x = weight * ((values[first + i] - origin) * unit);
          const float q = weight * nearest_level(x * zoom - (symmetric_ ? 0 : 0.5f));
          lanes.x[i] += x, lanes.q[i] += q, lanes.xq[i] += x * q, lanes.qq[i] += q * q;
        }
      }
      sums_[c].xq += total(lanes.xq), sums_[c].qq += total(lanes.qq);
      if (!symmetric_) sums_[c].x += total(lanes.x), sums_[c].q += total(lanes.q);
    }
    count_ += count;
  }

  // Rounded to bf16, as it is stored.
  MOEKERN_INLINE Affine best() const {
    if (!is_finite(low_) || !is_finite(high_)) return {NAN};
    if (!searchable()) return {0, 0, rounded_to(Element::BF16, centre())};
    float slope = 1, intercept = 0;
    double most_explained = 0;
    MOEKERN_ROLLED_ON_GPU
    for (const Sums<double>& s : sums_) {
      const double covariance = s.xq - s.x * s.q / count_, variance = s.qq - s.q * s.q / count_;
      if (variance <= 0 || covariance * covariance <= most_explained * variance) continue;
      most_explained = covariance * covariance / variance;
      slope = covariance / variance;
      intercept = (s.x - slope * s.q) / count_;
    }
    const float scale = rounded_to(Element::BF16, slope * step());
    if (symmetric_) return {scale};
    return {scale, kMiddle,
            rounded_to(Element::BF16, centre() + intercept * step() - kMiddle * scale)};
  }

 private:
  // Sums are kept per lane and added in a fixed order, so every device finds the same scale.
  static constexpr int kLanes = 16, kMiddle = middle_code(kElement);
  static constexpr int kCandidates = 9, kWider = kElement == Element::Int2 ? 1 : 3;
  static constexpr float kZoomStep = kElement == Element::Int2 ? 0.125f : 0.25f / kMiddle;

  template <class T>
  struct Sums {
    T x, q, xq, qq;
  };

  // Integers that sort as the floats do, with NaN beyond the infinities.
  MOEKERN_INLINE static int flip(int bits) { return bits ^ (bits >> 31 & 0x7fffffff); }
  MOEKERN_INLINE static int ordered(float value) { return flip(bit_cast<int>(value)); }
  MOEKERN_INLINE static float unordered(int key) { return bit_cast<float>(flip(key)); }

  MOEKERN_INLINE static float nearest_level(float x) {
    return round_to_integer(greater<float>(lesser<float>(x, kMiddle - 1), -kMiddle));
  }
  MOEKERN_INLINE static float total(float (&lanes)[kLanes]) {
    for (int i = 0; i < 8; ++i) lanes[i] += lanes[i + 8];
    for (int i = 0; i < 4; ++i) lanes[i] += lanes[i + 4];
    return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
  }

  MOEKERN_INLINE float centre() const { return symmetric_ ? 0 : low_ / 2 + high_ / 2; }
  // A symmetric scale takes the sign that gives the larger extreme the one spare negative code.
  MOEKERN_INLINE float step() const {
    if (symmetric_) return (high_ > -low_ ? high_ : low_) / -kMiddle;
    return (high_ / 2 - low_ / 2) / (kMiddle - 0.5f);
  }
  MOEKERN_INLINE bool searchable() const { return is_finite(step()) && fabsf(step()) >= 0x1p-126f; }

  bool symmetric_;
  float low_ = INFINITY, high_ = -INFINITY;
  int count_ = 0;
  Sums<double> sums_[kCandidates] = {};
};

}  // namespace moekern
