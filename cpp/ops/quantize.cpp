// The ops that convert between floating point, row-major codes and packed weights.
#include "ops/weights.h"

namespace moekern {
namespace {

Grid grid_of(const TensorSpec& spec) {
  const auto size = [&](size_t axis) {
    return axis < spec.shape.size() ? int(spec.shape[axis]) : 1;
  };
  return {size(0), size(1), size(2)};
}

int check_block_rows(const Checker& check, const Quantizer& q, i64 rows, int shift) {
  const bool fp8 = q.format == Format::Fp8, wide = shift >= group_shift(kLargestGroup);
  if (q.block_rows == kImplied) return fp8 && shift == group_shift(kLargestGroup) ? 128 : 1;
  if (q.block_rows == 1) return 1;
  const bool whole = q.block_rows == kWhole || q.block_rows >= rows;
  const bool can_span_rows = fp8 && wide && (whole || q.block_rows == 128);
  TVM_FFI_CHECK(can_span_rows, ValueError)
      << check.op() << "block_rows must be 1, or for fp8 in groups of 128 or more, 128 or -1, got "
      << q.block_rows;
  return whole ? greater<i64>(rows, 1) : 128;
}

struct Encoding {
  View values, given_global_scale;
  QuantizedSpec spec;
  i64 group_size;
};

Encoding plan_encoding(Checker& check, const DLTensor& values, const Quantizer& q) {
  Encoding e;
  check.known("format", q.format);
  check.known("scale_rule", q.scale_rule);
  check_scale_layout(check, q.format, q.scale_layout);
  const FormatTraits f = traits(q.format);
  const Text with_format{"with ", name_of(q.format)};
  const auto refuse_if = [&](bool misused, Text option) {
    check.absent(option, misused ? &q : nullptr, with_format);
  };
  refuse_if(!q.symmetric && !is_integer(f.element), "symmetric=False");
  refuse_if(q.scale_rule != ScaleRule::Floor && f.scale_type != Element::E8M0, "scale_rule");
  refuse_if(q.per_token && !f.has_global_scale, "per_token");
  refuse_if(q.global_scale && !f.has_global_scale, "global_scale");
  if (q.per_token) check.absent("global_scale", q.global_scale, "with per_token");

  e.values = check.floats("the input", &values, {{"E"}, {"N"}, {"K"}});
  const i64 batches = values.shape[0], rows = values.shape[1], columns = values.shape[2];
  check.range("E", batches, 0, kMaxCount);
  check.range("N", rows, 0, kMaxCount);
  check.range("K", columns, 1, kMaxWidth);
  e.given_global_scale = check.optional_floats("global_scale", q.global_scale, {{"E", batches}});
  e.group_size = q.group_size != kImplied ? q.group_size : f.group ? f.group : kWhole;
  const int shift = check_group(check, q.format, e.group_size, columns);
  const i64 groups = group_count(columns, shift);

  QuantizedSpec& spec = e.spec;
  spec.data = {{batches, rows, stream_bytes(f.element, columns)}, kUint8};
  spec.scales = {{batches, ceil_div(rows, check_block_rows(check, q, rows, shift)), groups},
                 storage_type(f.scale_type)};
  if (q.scale_layout != ScaleLayout::LINEAR) {
    spec.scales.shape = {batches, swizzled_bytes(q.scale_layout, rows, groups)};
  }
  if (!q.symmetric) spec.zeros = spec.scales;
  if (f.has_global_scale) spec.global_scale = {{batches}, kFloat32};
  if (q.per_token) spec.global_scale.shape.push_back(rows);
  return e;
}

QuantizedSpec plan_packing(Checker& check, const Codes& codes, const CodeMatrix& m) {
  check.range("E", m.batches, 0, kMaxExperts);
  check.range("N", m.rows, 1, 2 * kMaxWidth);
  const DLTensor* global = codes.global_scale;
  if (global && global->ndim != 1)
    check.shape("global_scale", global->shape, global->ndim, {{"E"}, {"", 2}});

  const i64 panels = ceil_div(m.rows, kPanelRows);
  QuantizedSpec spec;
  if (is_packed(m.codes.type)) {
    spec.data = {{m.batches, panels, panel_bytes(m.codes.type, round_up(m.columns, kSlabColumns))},
                 kUint8};
  }
  const i64 scale_panels = m.block_rows > 1 ? ceil_div(m.rows, kBlockRows) : panels;
  spec.scales = {{m.batches, scale_panels, m.groups(), kPanelRows}, storage_type(m.scales.type)};
  if (m.zeros) spec.zeros = {spec.scales.shape, storage_type(m.zeros.type)};
  spec.scale_bounds = {{m.batches}, kFloat32};
  return spec;
}

template <class Source>
void expand(Checker& check, const Source& source, int batches, const DLTensor& out, Stream stream) {
  const View to =
      check.floats("out", &out, {{"E", batches}, {"N", source.rows}, {"K", source.columns}});
  check.written();
  const Grid grid{batches, source.rows, ceil_div(source.columns, kSmallestGroup)};
  check.run(ExpandJob<Source>{grid, source, to}, stream);
}

}  // namespace

QuantizedSpec encoded_spec(const DLTensor& values, const Quantizer& quantizer) {
  Checker check("quantize", Checker::kDescribe);
  return plan_encoding(check, values, quantizer).spec;
}

void encode(const DLTensor& values, const Quantizer& q, const Codes& given, Stream stream) {
  Checker check("quantize", Checker::kRun);
  const Encoding e = plan_encoding(check, values, q);
  check.conforms("codes", given.codes, e.spec.data);
  check.conforms("scales", given.scales, e.spec.scales);
  check.conforms("zeros", given.zeros, e.spec.zeros);
  check.conforms("global_scale", given.global_scale, e.spec.global_scale);
  Codes codes = given;
  codes.format = q.format, codes.scale_layout = q.scale_layout;
  codes.columns = values.shape[2], codes.group_size = e.group_size;
  const CodeMatrix out = check_codes(check, codes, /*written=*/true);

  const auto scales_across_rows = [&](View peaks, const TensorSpec& spec, int block_rows) {
    check.run(FillJob{grid_of(spec), peaks, {}}, stream);
    if (grid_of(spec).columns == 1) peaks.stride[2] = 0;
    const Grid runs{out.batches, out.rows, ceil_div(out.columns, kLargestGroup)};
    check.run(PeakJob{runs, e.values, peaks, out.columns, block_rows}, stream);
    check.run(PeakToScaleJob{grid_of(spec), peaks, q.format}, stream);
  };
  if (e.given_global_scale) {
    check.run(FillJob{grid_of(e.spec.global_scale), out.global_scale, e.given_global_scale},
              stream);
  } else if (out.global_scale && !q.per_token) {
    scales_across_rows(out.global_scale, e.spec.global_scale, 1);
  }
  if (out.block_rows > 1) scales_across_rows(out.scales, e.spec.scales, out.block_rows);
  // Padding gets multiplied by kernels that read whole tiles, so it must not hold a NaN code.
  if (q.scale_layout != ScaleLayout::LINEAR &&
      e.spec.scales.shape[1] > i64(out.rows) * out.groups()) {
    // As a matrix, since its bytes may outnumber an int.
    const int width = round_up(out.groups(), 4), height = e.spec.scales.shape[1] / width;
    const i64* stride = out.scales.stride;
    const View cells{out.scales.data, {stride[0], width * stride[1], stride[1]}, out.scales.type};
    check.run(FillJob{{out.batches, height, width}, cells, {}}, stream);
  }
  const Grid groups{out.batches, out.rows, q.per_token ? 1 : out.groups()};
  check.run(EncodeJob{groups, e.values, out, q.format, q.scale_rule, q.per_token}, stream);
}

TensorSpec decoded_spec(const Codes& codes) {
  Checker check("decode", Checker::kDescribe);
  const CodeMatrix m = check_codes(check, codes);
  return {{m.batches, m.rows, m.columns}, kFloat32};
}

void decode(const Codes& codes, const DLTensor& out, Stream stream) {
  Checker check("decode", Checker::kRun);
  const CodeMatrix m = check_codes(check, codes);
  expand(check, m, m.batches, out, stream);
}

QuantizedSpec packed_spec(const Codes& codes) {
  Checker check("from_codes", Checker::kDescribe);
  return plan_packing(check, codes, check_codes(check, codes));
}

void pack(const Codes& codes, const Weights& given, Stream stream) {
  Checker check("from_codes", Checker::kRun);
  const CodeMatrix from = check_codes(check, codes);
  const QuantizedSpec spec = plan_packing(check, codes, from);
  check.conforms("packed codes", given.data, spec.data);
  check.conforms("packed scales", given.scales, spec.scales);
  check.conforms("packed zeros", given.zeros, spec.zeros);
  check.conforms("scale_bounds", given.scale_bounds, spec.scale_bounds);
  if (given.global_scale != codes.global_scale)
    check.absent("a packed global_scale", given.global_scale, "since that of the codes serves");
  const Weights weights{given.data ? given.data : codes.codes,
                        given.scales,
                        given.zeros,
                        nullptr,
                        given.scale_bounds,
                        codes.format,
                        from.rows,
                        from.columns};
  const Matrix to =
      check_weights(check, "packed", weights, {{"E"}, {"N"}, {"K"}}, {}, /*written=*/true);

  if (given.data) {
    const Grid slabs{to.experts, to.panels(), ceil_div(to.columns, kSlabColumns)};
    check.run(PackCodesJob{slabs, from, to.codes}, stream);
  }
  const View bounds{reinterpret_cast<u8*>(const_cast<float*>(to.scale_bounds)), {sizeof(float)}};
  check.run(FillJob{grid_of(spec.scale_bounds), bounds, {}}, stream);
  check.run(PackScalesJob{grid_of(spec.scales), from, to.scales, to.zeros, bounds, to.panel_shift},
            stream);
}

void dequantize(const Weights& weights, const DLTensor& out, Stream stream) {
  Checker check("dequantize", Checker::kRun);
  const Matrix m = check_weights(check, "weights", weights, {{"E"}, {"N"}, {"K"}});
  expand(check, m, m.experts, out, stream);
}

}  // namespace moekern
