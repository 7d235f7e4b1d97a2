// Turns weights in shared memory into the A operand of mma.sync or wgmma.
//
// Weights are the A operand, so a batch of one token wastes 7 of 8 columns, not 63 of 64 rows.
// Lane (g, t) feeds a pair of adjacent weight rows to MMA rows g and g + 8. Its sums are then
// [0], [1] for the first row and [2], [3] for the second, of tokens 2t and 2t + 1.
#pragma once

#include "cuda/arch.h"
#include "cuda/decoder_list.h"
#include "cuda/ptx/pairs.cuh"

namespace moekern::cuda {

template <int kIndex>
struct Decoder {
  static constexpr Element kElement = kDecoders[kIndex].element,
                           kOperand = kDecoders[kIndex].operand;
  static constexpr Scaling kScaling = kDecoders[kIndex].scaling;
  static constexpr int kStep = kDecoders[kIndex].step,
                       kEntryBytes = kDecoders[kIndex].entry_bytes();
  static constexpr int kWidest = kDecoders[kIndex].widest, kTileStep = kSmallestTileLimit;
  static constexpr bool kPacked = is_packed(kElement), kAffine = kScaling == Scaling::Affine;
  static constexpr int kBits = bits_of(kElement), kFields = field_count(kElement),
                       kPlanes = kPacked && kFields == 1 ? 8 / kBits : 1;
  static constexpr bool kFp8 = kOperand == Element::E4M3;  // see fp8.cuh
  static constexpr bool kSmallFloat = kPacked && !is_integer(kElement);
  static constexpr bool kFixedGroup = kSmallFloat || kScaling == Scaling::Direct;
  static constexpr int kDirectBytes = bytes_of(direct_scale_type(kElement));
  using P = Pairs<kFp8 ? Element::BF16 : kOperand>;

  // Masking a code gives its value times 2^kUnit for free. Scales are raised by a gain of their
  // expert's own until the largest is near 2^kTop, which brings the product into the operand's
  // range whatever the scales are. The epilogue undoes both, exactly.
  static constexpr int kUnit = kFp8                   ? 0
                               : kAffine              ? P::kSubnormalExponent + P::kBias
                               : is_integer(kElement) ? P::kSubnormalExponent
                               : kSmallFloat          ? 1 - P::kBias
                                                      : 0;
  static constexpr int kTop = kFp8 ? 7 : lesser(P::kBias, (P::kBf16 ? -6 : 6) - kUnit);

  // A row's only scale is left to the epilogue, so that its weights are not rounded at all.
  MOEKERN_DEVICE static bool scales_last(const Matrix& m) {
    return kScaling != Scaling::None && !kFixedGroup && m.groups() == 1 && !m.zeros;
  }

  MOEKERN_DEVICE static ExpertScales expert_scales(const Matrix& m, int expert) {
    ExpertScales s{1, {1, 1}};
    if (kScaling == Scaling::None) return s;
    if (kScaling != Scaling::Sums && !scales_last(m)) s.bound = __ldcg(m.scale_bounds + expert);
    for (int half = 0; half < 2 && m.global_scale; ++half)
      s.global[half] = __ldcg(&m.global_scale.as<float>(expert, half));
    return s;
  }
  MOEKERN_DEVICE static int gain(float bound) {
    return max(min(kTop - 1 - exponent_of(bound), 127), -126);
  }
  MOEKERN_DEVICE static float undo(int gain) {
    const int exponent = -(gain + kUnit);
    return kScaling == Scaling::None || kScaling == Scaling::Sums
               ? 1
               : power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1));
  }

  // Of one group, for the two rows of a pair.
  struct Scales {
    u32 scale[kPlanes], zero, offset;
    u32 remainder;  // what rounding the scale to the operand's type lost
  };

  MOEKERN_DEVICE static Scales expand(u32 scale) {
    Scales s{{scale}};
    if constexpr (is_integer(kElement)) {
#pragma unroll
      for (int p = 1; p < kPlanes; ++p)
        s.scale[p] = P::multiply(scale, P::power_of_two(-kBits * p));
      s.offset = P::multiply(scale, P::power_of_two(kBits - 1 + kUnit) | P::kSigns);
    }
    return s;
  }

  // `codes` has one in the low byte of each half, in whichever plane.
  MOEKERN_DEVICE static u32 integers(u32 codes, int plane, const Scales& s, int row) {
    const u32 masked = codes & (((1u << kBits) - 1) << kBits * plane) * P::kBoth;
    const u32 offset = P::broadcast(s.offset, row);
    // A zero point that is a power of two lets one FMA round the weight exactly.
    if constexpr (!kAffine) return P::fma(masked, P::broadcast(s.scale[plane], row), offset);
    const u32 centred =
        P::fma(masked, P::power_of_two(P::kBias - kBits * plane), P::broadcast(s.zero, row));
    return P::fma(centred, P::broadcast(s.scale[0], row),
                  P::fma(centred, P::broadcast(s.remainder, row), offset));
  }

  // Moves e2m1 nibbles onto the sign, the two lowest exponent bits and the top mantissa bit.
  MOEKERN_DEVICE static u32 place_nibbles(u32 codes, int plane) {
    constexpr int kLowest = P::kMantissa - 1;
    constexpr u32 kMagnitude = (7u << kLowest) * P::kBoth;
    if constexpr (P::kBf16) {  // there is room for one multiplication to make both copies
      const u32 nibbles = codes & 0xf * P::kBoth << 4 * plane;
      return nibbles * ((1u << 12 | 1u << kLowest) >> 4 * plane) & (P::kSigns | kMagnitude);
    }
    return (codes << (12 - 4 * plane) & P::kSigns) | (codes << (kLowest - 4 * plane) & kMagnitude);
  }
};

// The kernel that `pick` gives for a Decoder, or null for one that only Hopper has.
template <int kIndex = 0, class Pick>
const void* kernel_for(int decoder, Pick pick) {
  if constexpr (kIndex < kDecoderCount) {
    if (decoder != kIndex) return kernel_for<kIndex + 1>(decoder, pick);
    if constexpr (MOEKERN_ARCH::kHopper || !Decoder<kIndex>::kFp8)
      return reinterpret_cast<const void*>(pick(Decoder<kIndex>{}));
  }
  return nullptr;
}

template <Element kType>
MOEKERN_DEVICE float2 load_pair(u32 address) {
  if constexpr (kType == Element::F32) return bit_cast<float2>(load_shared_64(address));
  if constexpr (bits_of(kType) == 16) return Pairs<kType>::unpack(load_shared_32(address));
  if constexpr (bits_of(kType) == 8) {
    using Halves = Pairs<Element::F16>;
    const u32 bytes = load_shared_16(address);
    if (kType == Element::E4M3) return Halves::unpack(Halves::from_e4m3(bytes));
    if (kType == Element::E8M0) return {value_of(kType, bytes & 255), value_of(kType, bytes >> 8)};
    return {float(bytes & 255), float(bytes >> 8)};
  }
}

// Of any type that an integer's scales or offsets can have.
template <Element kType>
MOEKERN_DEVICE float2 load_factors(u32 address, int group) {
  if constexpr (is_factored(kType)) {
    constexpr int kBytes = bytes_of(kType);
    const u8* cell = static_cast<const u8*>(__cvta_shared_to_generic(address));
    return {cell_value(kType, cell, kPanelRows * kBytes, group),
            cell_value(kType, cell + kBytes, kPanelRows * kBytes, group)};
  } else {
    return load_pair<kType>(address);
  }
}
template <class Function>
MOEKERN_DEVICE void with_factor_type(Element type, Function function) {
  with_plain(type, function);
  with_element<Element::Factored16, Element::Factored8>(type, function);
}

// The scales of kPairs pairs of rows, over kSpan columns, for one warp. Converting them once per
// warp keeps their many types out of the K loop.
template <class D, int kPairs, int kSpan>
class ScaleTable {
 public:
  MOEKERN_DEVICE ScaleTable(const Matrix& m, u32 table, int gain)
      : m_(m), table_(table), gain_(power_of_two(gain)) {}

  // `scales` and `zeros` are where the span's first group has pair lane % kPairs.
  MOEKERN_DEVICE void fill(u32 scales, u32 zeros) const {
    if constexpr (D::kEntryBytes > 0) {
      const auto convert = [&](auto tag) { fill_from<decltype(tag)::kValue>(scales, zeros); };
      __syncwarp();
      if constexpr (D::kSmallFloat) {
        convert(ElementTag<D::kStep == 32 ? Element::E8M0 : Element::E4M3>{});
      } else if constexpr (D::kAffine) {
        with_factor_type(m_.scales.type, convert);
      } else {
        with_plain(m_.scales.type, convert);
        if constexpr (!is_integer(D::kElement))
          with_element<Element::E8M0>(m_.scales.type, convert);
      }
      __syncwarp();
    }
  }

  // `stored` is where the span's first group has this pair's scales.
  MOEKERN_DEVICE typename D::Scales at(int pair, int column, u32 stored) const {
    const int group = D::kFixedGroup ? column / D::kStep : column >> m_.group_shift;
    const u32 entry = table_ + (group * kPairs + pair) * D::kEntryBytes;
    if constexpr (D::kScaling == Scaling::None) {
      return {};
    } else if constexpr (D::kScaling == Scaling::Direct) {
      // An e8m0 is a bf16's exponent. Its smallest code becomes 0, and its NaN infinity.
      const u32 address = stored + group * kPanelRows * D::kDirectBytes;
      const u32 scales = D::kDirectBytes == 2
                             ? load_shared_32(address)
                             : __byte_perm(load_shared_16(address), 0, 0x4140) * 128;
      return D::expand(D::P::multiply(scales, D::P::pack(gain_, gain_)));
    } else if constexpr (D::kAffine) {
      const uint4 words = load_shared_128(entry);
      return {{words.x}, words.y, words.z, words.w};
    } else {
      return D::expand(load_shared_32(entry));
    }
  }

 private:
  template <Element kType>
  MOEKERN_DEVICE void fill_from(u32 scales, u32 zeros) const {
    const int groups = D::kFixedGroup ? kSpan / D::kStep : group_count(kSpan, m_.group_shift);
    constexpr int kUnroll = D::kFixedGroup ? 4 : 1;
#pragma unroll kUnroll
    for (int first = 0; first < groups; first += 32 / kPairs) {
      const int group = first + lane_index() / kPairs;
      if (!D::kFixedGroup && group >= groups) break;
      float2 scale = load_factors<kType>(scales + group * kPanelRows * bytes_of(kType), group);
      if (D::scales_last(m_)) scale = {1, 1};
      const u32 entry = table_ + (first * kPairs + lane_index()) * D::kEntryBytes;
      const u32 raised = D::P::pack(scale.x * gain_, scale.y * gain_);
      if constexpr (D::kAffine) {
        const uint2 shifts = zero_and_offset(zeros, group, scale);
        const float2 kept = D::P::unpack(raised);
        const u32 remainder = D::P::pack(scale.x * gain_ - kept.x, scale.y * gain_ - kept.y);
        store_shared(entry, uint4{raised, shifts.x, shifts.y, remainder});
      } else {
        store_shared(entry, raised);
      }
    }
  }

  MOEKERN_DEVICE uint2 zero_and_offset(u32 zeros, int group, float2 scale) const {
    const u32 address = zeros + group * cell_bytes(m_.zeros);
    constexpr float kMiddle = middle_code(D::kElement);
    float2 zero = {kMiddle, kMiddle}, offset = {};
    if (m_.zeros && m_.zeros.type == Element::Int8) {
      zero = load_pair<Element::Int8>(address);
    } else if (m_.zeros) {
      with_factor_type(m_.zeros.type, [&](auto tag) {
        offset = load_factors<decltype(tag)::kValue>(address, group);
      });
      // Most of an offset becomes a zero point, which is exact. Otherwise the rounding errors of
      // the scale and the offset would stay while their terms cancel.
      const auto split = [](float& offset, float scale) {
        const float point = rintf(fminf(fmaxf(__fdividef(-offset, scale), 0), 2 * kMiddle - 1));
        offset = fmaf(point, scale, offset);
        return point;
      };
      zero = {split(offset.x, scale.x), split(offset.y, scale.y)};
    }
    const float unit = power_of_two(D::kUnit);
    return {D::P::pack(zero.x * -unit, zero.y * -unit),
            D::P::pack(offset.x * gain_ * unit, offset.y * gain_ * unit)};
  }

  const Matrix& m_;
  u32 table_;
  float gain_;
};

// Row-major weights lie in atoms: 128 bytes of each of 8 rows, their 16-byte pieces swizzled.
constexpr int kAtomRowBytes = 128, kAtomBytes = 8 * kAtomRowBytes;
MOEKERN_DEVICE u32 swizzled(int row, int piece) {
  return row * kAtomRowBytes + (piece ^ row % 8) * 16;
}

// One lane's share of a pair of rows, over kSpan columns. For row-major weights the pairs' first
// rows make one atom, their second rows lie kRowStride on, and 2 * kRowStride on K continues.
template <class D, int kSpan, int kRowStride>
class Fragments {
 public:
  // What to add to the address of a warp's first atom, or of the panel that holds `row`.
  MOEKERN_DEVICE static u32 lane_offset(int row) {
    const int lane = lane_index();
    if (D::kPacked) return lane % 4 * kLineBytes + row % kPanelRows * 4;
    if (D::kBits == 8 && !D::kFp8) return swizzled(lane / 4, 0) + lane % 4 * 2;
    return lane / 8 % 2 * kRowStride + swizzled(lane % 8, lane / 16);
  }

  MOEKERN_DEVICE void fetch(u32 address) {
    address_ = address;
#pragma unroll
    for (int i = 0; D::kPacked && i < kBlocks; ++i) {
      const Field field = field_of(D::kElement, i % kSlabBlocks / 2);
      const int line = lane_index() % 4, shift = field.line_shift(line);
      const uint2 pair =
          load_shared_64(address + i / kSlabBlocks * kSlabBytes + i % kSlabBlocks * kBlockBytes +
                         field.line_offset(line) - line * kLineBytes);
      words_[i] = {pair.x >> shift, pair.y >> shift};
    }
  }

  // The operand for columns 16 * plane and on.
  MOEKERN_DEVICE void decode(u32 (&a)[4], int plane, const typename D::Scales& s) const {
    constexpr int kPlaneBytes = kPlaneColumns * D::kBits / 8;
    const int byte = plane * kPlaneBytes;
    const u32 in_atom = (address_ ^ byte % kAtomRowBytes) + byte / kAtomRowBytes * 2 * kRowStride;
    if constexpr (D::kBits == 16) {
      load_matrices(a, in_atom);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = i % 2, half = i / 2;
        if constexpr (D::kPacked) {
          a[i] = from_words(plane, row, half, s);
        } else {
          a[i] = from_bytes(load_shared_16(in_atom + row * kRowStride + 8 * half), row, s);
        }
      }
    }
  }

 private:
  using P = typename D::P;
  static constexpr int kSlabBytes = panel_bytes(D::kElement, kSlabColumns),
                       kSlabBlocks = ceil_div(kSlabBytes, kBlockBytes);
  static constexpr int kBlocks = D::kPacked ? kSpan / kSlabColumns * kSlabBlocks : 1;

  MOEKERN_DEVICE u32 word(Field field, int plane, int row, int half) const {
    const uint2 pair =
        words_[plane / 4 * kSlabBlocks + field.block_offset(plane % 4) / kBlockBytes];
    return (row ? pair.y : pair.x) >> 8 * half;
  }

  MOEKERN_DEVICE u32 from_words(int plane, int row, int half, const typename D::Scales& s) const {
    const u32 codes = word(field_of(D::kElement, 0), plane, row, half);
    if constexpr (is_integer(D::kElement) && D::kFields == 2) {
      constexpr Field kLow = field_of(D::kElement, 1);
      constexpr u32 kLowMask = kLow.mask() * P::kBoth;
      const u32 low = word(kLow, plane, row, half) >> kLow.shift_in_byte(plane % 4);
      const u32 high = plane % 2 ? codes >> (4 - kLow.bits) : codes << kLow.bits;
      return D::integers((high & ~kLowMask) | (low & kLowMask), 0, s, row);
    } else if constexpr (is_integer(D::kElement)) {
      return D::integers(codes, plane % D::kPlanes, s, row);
    } else {
      u32 values = D::place_nibbles(codes, plane % 2);
      if constexpr (D::kBits == 6) {
        const u32 low = word(field_of(D::kElement, 1), plane, row, half) >> plane % 4 * 2;
        values |= (low & 3 * P::kBoth) << (P::kMantissa - 3);
      }
      return P::multiply(values, P::broadcast(s.scale[0], row));
    }
  }

  MOEKERN_DEVICE static u32 from_bytes(u32 bytes, int row, const typename D::Scales& s) {
    if constexpr (is_integer(D::kElement)) {
      return D::integers(__byte_perm(bytes, 0, 0x4140), 0, s, row);
    } else {
      return P::multiply(P::from_e4m3(bytes), P::broadcast(s.scale[0], row));
    }
  }

  u32 address_;
  uint2 words_[kBlocks];
};

}  // namespace moekern::cuda
