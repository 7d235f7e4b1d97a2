#include "ops/weights.h"

#include <tvm/ffi/dtype.h>

#include <algorithm>

namespace moekern {
namespace {

i64 size_of(const DLTensor* tensor, int axis) {
  return tensor && axis < tensor->ndim ? tensor->shape[axis] : 1;
}

// No two group sizes give a row the same number of groups, unless it is one.
i64 implied_group(const Checker& check, Format format, i64 groups, i64 columns) {
  if (traits(format).has_fixed_scheme()) return traits(format).group;
  for (int size = kSmallestGroup; groups > 1 && size <= kLargestGroup; size *= 2) {
    if (ceil_div(columns, size) == groups) return size;
  }
  TVM_FFI_CHECK(groups == 1, ValueError)
      << check.op() << "scales must have one group a row, or groups of 16, 32, 64 or 128, got "
      << groups << " groups for K=" << columns;
  return kWhole;
}

// Floating point, or for integer weights also factored.
View check_factors(Checker& check, Format format, int shift, Text name, const DLTensor* cells,
                   Axes axes, Text why) {
  for (Element type : {Element::Factored8, Element::Factored16}) {
    if (!cells || cells->dtype != storage_type(type) || !is_integer(traits(format).element))
      continue;
    View view = check.exactly(cells->dtype, name, cells, axes, why);
    view.type = type;
    const int run = factored_run(type);
    const bool whole_runs = size_of(cells, 2) % run == 0 && 1 << shift <= kSlabColumns / run;
    TVM_FFI_CHECK(whole_runs, ValueError)
        << check.op() << name << " of " << cells->dtype << " are factored, so they need runs of "
        << run << " groups of at most " << kSlabColumns / run << ", got " << size_of(cells, 2)
        << " groups";
    return view;
  }
  return check.floats(name, cells, axes, why);
}

View check_scales(Checker& check, Format format, int shift, Text name, const DLTensor* scales,
                  Axes axes, Text why) {
  const FormatTraits f = traits(format);
  return f.has_fixed_scheme() ? check.bytes(f.scale_type, name, scales, axes, why)
                              : check_factors(check, format, shift, name, scales, axes, why);
}

View check_zeros(Checker& check, Format format, int shift, Text name, const DLTensor* zeros,
                 Axes axes, Text why) {
  if (!is_integer(traits(format).element)) check.absent(name, zeros, {"with ", name_of(format)});
  const int kind = zeros->dtype.code;
  const bool offsets =
      kind == kDLFloat || kind == kDLBfloat || (kind == kDLInt && zeros->dtype.bits <= 16);
  return offsets ? check_factors(check, format, shift, name, zeros, axes, why)
                 : check.bytes(Element::Int8, name, zeros, axes, why);
}

// One factor for each matrix, or for each of `parts` equal ranges of its rows.
View check_global_scale(Checker& check, Text name, const DLTensor* scale, i64 matrices, i64 rows,
                        i64 parts) {
  if (!scale) return {};
  if (scale->ndim == 1) return check.exactly(kFloat32, name, scale, {{"E", matrices}});
  View view = check.exactly(kFloat32, name, scale, {{"E", matrices}, {"", parts}});
  TVM_FFI_CHECK(parts == rows || rows % parts == 0, ValueError)
      << check.op() << name << " cannot split " << rows << " rows into " << parts
      << " equal ranges";
  return view;
}

Matrix check_plain(Checker& check, const char* name, const Weights& w, Axes axes, Text why) {
  Matrix m;
  m.codes = check.floats(name, w.data, axes, why);
  for (const DLTensor* part : {w.scales, w.zeros, w.global_scale, w.scale_bounds}) {
    check.absent({name, " scales"}, part, "with plain weights");
  }
  return m;
}

}  // namespace

int check_group(const Checker& check, Format format, i64 size, i64 columns) {
  const FormatTraits f = traits(format);
  const bool suits_format = !f.has_fixed_scheme() || size == f.group;
  TVM_FFI_CHECK(suits_format, ValueError) << check.op() << "group_size must be " << f.group
                                          << " for " << name_of(format) << ", got " << size;
  if (size >= kSmallestGroup && size <= kLargestGroup && (size & (size - 1)) == 0)
    return group_shift(size);
  const bool whole_row = size == kWhole || size >= columns;
  TVM_FFI_CHECK(whole_row, ValueError)
      << check.op() << "group_size must be 16, 32, 64, 128 or the whole row (K=" << columns
      << " or -1), got " << size;
  return kWholeRowShift;
}

void check_scale_layout(const Checker& check, Format format, ScaleLayout layout) {
  check.known("scale_layout", layout);
  const bool suits_format = layout == ScaleLayout::LINEAR || traits(format).has_fixed_scheme();
  TVM_FFI_CHECK(suits_format, ValueError) << check.op() << "scale_layout must be LINEAR for "
                                          << name_of(format) << ", got " << name_of(layout);
}

Matrix check_weights(Checker& check, const char* name, const Weights& w, Axes axes, Text why,
                     bool written) {
  const bool plain = w.format == Format::Plain;
  Matrix m = plain ? check_plain(check, name, w, axes, why) : Matrix{};
  const i64 experts = size_of(w.data, 0), rows = plain ? w.data->shape[1] : w.rows;
  const i64 columns = plain ? w.data->shape[2] : w.columns, shape[] = {experts, rows, columns};
  check.shape(name, shape, 3, axes, why);
  check.range({"the number of experts in ", name}, experts, 0, kMaxExperts);
  check.range({"the number of rows in ", name}, rows, 1, 2 * kMaxWidth);
  check.range({"the number of columns in ", name}, columns, 1, kMaxWidth);
  m.experts = experts, m.rows = rows, m.columns = columns;
  if (plain) return m;

  check.known({name, " format"}, w.format);
  const Element element = traits(w.format).element;
  const auto in_panels = [&](int cuda_alignment) {
    check.contiguous(cuda_alignment);
    if (written) check.written();
  };
  const Axis each{"E", experts}, panels{"panels", m.panels()};
  if (is_packed(element)) {
    const Axis bytes{"bytes", panel_bytes(element, round_up(m.columns, kSlabColumns))};
    m.codes = check.bytes(element, {name, " codes"}, w.data, {each, panels, bytes}, why);
    in_panels(16);
  } else {
    m.codes =
        check.bytes(element, {name, " codes"}, w.data, {each, {"N", rows}, {"K", columns}}, why);
  }
  const i64 group = implied_group(check, w.format, size_of(w.scales, 2), columns);
  m.group_shift = check_group(check, w.format, group, columns);
  const i64 given = size_of(w.scales, 1);
  if (w.format == Format::Fp8 && given != m.panels() && given == ceil_div(rows, kBlockRows))
    m.panel_shift = kBlockPanelsShift;
  const Axes cells = {each, {"panels", m.scale_panels()}, {"groups", m.groups()}, {"", kPanelRows}};
  m.scales = check_scales(check, w.format, m.group_shift, {name, " scales"}, w.scales, cells, why);
  in_panels(16);
  if (w.zeros) {
    m.zeros = check_zeros(check, w.format, m.group_shift, {name, " zeros"}, w.zeros, cells, why);
    in_panels(16);
  }
  m.scale_bounds =
      &check.exactly(kFloat32, {name, " scale_bounds"}, w.scale_bounds, {each}).as<float>(0);
  in_panels(4);
  m.global_scale =
      check_global_scale(check, {name, " global_scale"}, w.global_scale, experts, rows, 2);
  return m;
}

CodeMatrix check_codes(Checker& check, const Codes& c, bool written) {
  const auto mark = [&](const View& view) {
    if (written && view) check.written();
    return view;
  };
  check.known("format", c.format);
  check_scale_layout(check, c.format, c.scale_layout);
  const Element element = traits(c.format).element;
  const i64 held = size_of(c.codes, 2), rows = size_of(c.codes, 1), batches = size_of(c.codes, 0);
  const i64 columns = c.columns != kImplied
                          ? c.columns
                          : std::clamp<i64>(held, 0, kMaxCount) * 8 / bits_of(element);
  check.range("K", columns, 1, kMaxWidth);
  CodeMatrix m;
  m.codes = mark(check.bytes(element, "codes", c.codes,
                             {{"E"}, {"N"}, {"bytes", stream_bytes(element, columns)}}));
  if (written) check.contiguous();
  check.range("E", batches, 0, kMaxCount);
  check.range("N", rows, 0, kMaxCount);
  m.batches = batches, m.rows = rows, m.columns = columns, m.scale_layout = c.scale_layout;

  const i64 group = c.group_size != kImplied
                        ? c.group_size
                        : implied_group(check, c.format, size_of(c.scales, 2), columns);
  m.group_shift = check_group(check, c.format, group, columns);
  const i64 scale_rows = size_of(c.scales, 1);
  if (c.format == Format::Fp8 && scale_rows != rows) {
    m.block_rows = scale_rows == 1                     ? greater<i64>(rows, 1)
                   : scale_rows == ceil_div(rows, 128) ? 128
                                                       : 1;
  }
  const Axis each{"E", batches},
      blocks{m.block_rows == 1 ? "N" : "row blocks", ceil_div(rows, m.block_rows)};
  const Axes swizzled = {each, {"bytes", swizzled_bytes(c.scale_layout, rows, m.groups())}};
  const Axes per_group = {each, blocks, {"groups", m.groups()}};
  const Axes per_row = {each, blocks}, per_matrix = {each};
  const int rank = c.scales && m.groups() == 1 ? c.scales->ndim : 3;
  const Axes cells = c.scale_layout != ScaleLayout::LINEAR ? swizzled
                     : rank == 2                           ? per_row
                     : rank == 1 && blocks.size == 1       ? per_matrix
                                                           : per_group;
  m.scales = mark(check_scales(check, c.format, m.group_shift, "scales", c.scales, cells, {}));
  if (c.zeros)
    m.zeros = mark(check_zeros(check, c.format, m.group_shift, "zeros", c.zeros, cells, {}));

  const i64 parts = size_of(c.global_scale, 1) == rows ? rows : 2;
  m.global_scale =
      mark(check_global_scale(check, "global_scale", c.global_scale, batches, rows, parts));
  m.global_rows = parts == rows ? 1 : greater<i64>(rows / 2, 1);
  return m;
}

}  // namespace moekern
