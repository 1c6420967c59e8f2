// Complex numbers. Most ops are linear in their tensors, so their real lowering serves for the
// parts.
#include "ops/complex.h"

#include <algorithm>
#include <bit>
#include <numbers>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

using Names = std::vector<std::string_view>;
using Extension = std::function<Results(const Call&, const Definition&)>;

// Looks through what only joined the parts, so that work on them fuses as if it never had.
Value part_at(Value pairs, int which) {
  const int last = pairs.rank() - 1;
  const auto* joining = pairs.node().as<prim::Concat>();
  if (joining && joining->axis == last && pairs.input(0).shape(last) == 1)
    return squeeze(pairs.input(which), {last});
  return select(pairs, last, which);
}

Bound for_each_item(const Bound& given, const std::function<Bound(const Bound&)>& change) {
  if (!given.as<Bound::List>()) return change(given);
  Bound::List items;
  for (const Bound& item : *given.as<Bound::List>()) items.push_back(change(item));
  return {items};
}

bool is_complex_operand(const Bound& given) {
  return given.as<Complex>() || given.as<std::complex<double>>();
}

// One part of an operand. The imaginary one of a real operand is zero.
Bound part_of_operand(const Bound& given, int which, DType dtype) {
  if (const auto* tensor = given.as<Complex>())
    return {cast(part_at(tensor->pairs, which), dtype), given.traced};
  if (const auto* number = given.as<std::complex<double>>())
    return {which == 0 ? number->real() : number->imag()};
  if (const auto* tensor = given.as<Value>())
    return {which == 0 ? cast(*tensor, dtype) : full(*tensor->graph, tensor->shape(), {}, dtype)};
  return which == 0 || given.as<std::monostate>() ? given : Bound{0.0};
}

Call on_part(const Call& call, const Names& terms, int which) {
  const DType dtype = part_dtype(call);
  return call.changed([&](std::string_view name, const Bound& given) -> Bound {
    if (given.as<DType>()) return {part_of(*given.as<DType>())};
    if (std::ranges::count(terms, name) == 0) return given;
    return for_each_item(given,
                         [&](const Bound& item) { return part_of_operand(item, which, dtype); });
  });
}

// For an op that moves or adds up the arguments `terms`, by real factors.
Extension linear_in(const Names& terms) {
  return [=](const Call& call, const Definition& real) {
    Values results = real.lower(on_part(call, terms, 0)).tensors;
    const DType wanted = call.traced_dtype.value_or(DType::Complex64);
    if (!is_complex(wanted) && wanted != DType::Bool) return results;
    const Values imaginary = real.lower(on_part(call, terms, 1)).tensors;
    for (size_t i = 0; i < results.size(); ++i) {
      results[i] =
          wanted == DType::Bool
              ? cast(results[i], wanted) | cast(imaginary[i], wanted)
              : pairs_of({cast(results[i], part_of(wanted)), cast(imaginary[i], part_of(wanted))});
    }
    return results;
  };
}

// For an op that writes into `self`. Its scatters are made again of the pairs, so that they can be
// in place.
Results written_in_place(const Call& call, const Definition& real) {
  const Names terms{"self", "src", "source", "values"};
  if (!call["self"].as<Complex>()) return linear_in(terms)(call, real);
  Value pairs = call["self"].as<Complex>()->pairs;
  for (int which = 0; which < 2; ++which) {
    const Call on_one = on_part(call, terms, which);
    const Value written = real.lower(on_one).tensors.at(0);
    if (!written.node().is<prim::Scatter>() || written.input(0).id != on_one.tensor("self").id)
      return linear_in(terms)(call, real);
    prim::Scatter wider = *written.node().as<prim::Scatter>();
    wider.target.coordinates.emplace_back(which);
    Values inputs{pairs};
    for (int i = 1; i < std::ssize(written.node().inputs); ++i) inputs.push_back(written.input(i));
    pairs = add_node(wider, pairs.type(), inputs);
  }
  return pairs;
}

// For one that multiplies `factors`, and adds `terms`: a real product for each choice of their
// parts.
Extension multilinear_in(const Names& factors, const Names& terms = {}) {
  return [=](const Call& call, const Definition& real) {
    constexpr int kMostFactors = 6;
    const DType dtype = part_dtype(call);
    std::array<std::optional<Value>, 2> sums;
    int count = 0;
    for (unsigned choice = 0; choice == 0 || choice < 1U << count; ++choice) {
      const int turns = std::popcount(choice);  // each a factor of i
      std::optional<Value>& total = sums.at(turns % 2);
      count = 0;
      const Value product =
          real.lower(call.changed([&](std::string_view name, const Bound& given) {
                if (std::ranges::count(terms, name) != 0) {
                  const Bound term = part_of_operand(given, turns % 2, dtype);
                  return total ? part_of_operand(term, 1, dtype) : term;
                }
                if (std::ranges::count(factors, name) == 0) return given;
                return for_each_item(given, [&](const Bound& item) {
                  return part_of_operand(
                      item, is_complex_operand(item) ? static_cast<int>(choice >> count++ & 1) : 0,
                      dtype);
                });
              }))
              .tensors.at(0);
      if (count == 0 || count > kMostFactors)
        fail("it needs from 1 to {} complex factors", kMostFactors);
      total = !total ? product : (turns % 4 < 2 ? *total + product : *total - product);
    }
    return pairs_of({sums[0].value(), sums[1].value()});
  };
}

// The views that lead from a part to `result` are made again of the pairs, which writes then reach.
Value lifted(Value result, const std::map<NodeId, Value>& pairs) {
  if (pairs.contains(result.id)) return pairs.at(result.id);
  const Shape shape = joined(result.shape(), Shape{2});
  if (product(shape) == 0) return full(*result.graph, shape, {}, result.dtype());
  const auto* step = result.node().as<prim::View>();
  if (!step) fail("with these arguments it takes real tensors only");
  prim::View wider = *step;
  wider.source.coordinates.push_back(Expr::index(result.rank(), 2));
  if (wider.inverse) wider.inverse->coordinates.push_back(Expr::index(result.input(0).rank(), 2));
  return view(lifted(result.input(0), pairs), shape, wider);
}

Results as_view(const Call& call, const Definition& real) {
  std::map<NodeId, Value> pairs;
  const auto one_part = [&](const Bound& given) -> Bound {
    if (!given.as<Complex>()) return given;
    const Value own = given.as<Complex>()->pairs;
    const Value first = select(own, own.rank() - 1, 0);
    pairs.emplace(first.id, own);
    return {first, given.traced};
  };
  Results results = real.lower(call.changed(
      [&](std::string_view, const Bound& given) { return for_each_item(given, one_part); }));
  for (Value& result : results.tensors) {
    // One of a list may be real.
    Value source = result;
    while (!pairs.contains(source.id) && source.node().is<prim::View>()) source = source.input(0);
    if (pairs.contains(source.id) || real.aliasing != Aliasing::WithList)
      result = lifted(result, pairs);
  }
  return results;
}

Results converted_complex(const Call& call, const Definition& real) {
  const auto* self = call["self"].as<Complex>();
  if (self && call.traced_dtype == complex_of(self->pairs.dtype()))
    return call.flag("copy") ? copy(self->pairs) : self->pairs;
  const DType dtype = call.traced_dtype.value_or(DType::Complex64);
  const auto [re, im] = parts_of(call, "self", self ? self->pairs.dtype() : part_of(dtype));
  if (dtype == DType::Bool) return cast(re, dtype) | cast(im, dtype);
  if (is_complex(dtype)) return pairs_of({cast(re, part_of(dtype)), cast(im, part_of(dtype))});
  return real.aliasing == Aliasing::Never ? cast(re, dtype) : copy(cast(re, dtype));
}

Results complex_quotient(const Call& call, const Definition& real) {
  if (!is_complex_operand(call["other"])) return linear_in({"self"})(call, real);
  return pairs_of(parts_of(call, "self", part_dtype(call)) /
                  parts_of(call, "other", part_dtype(call)));
}

// The real op, of the magnitudes or of each part.
Results of_magnitudes(const Call& call, const Definition& real) {
  return real.lower(call.changed([&](std::string_view, const Bound& given) -> Bound {
    if (given.as<DType>()) return {part_of(*given.as<DType>())};
    return given.as<Complex>() ? Bound{magnitude(parts_of(given.as<Complex>()->pairs))} : given;
  }));
}

Extension joining_parts(Value (*join)(Value, Value)) {
  return [join](const Call& call, const Definition& real) {
    const Names terms{"self", "other"};
    return join(real.lower(on_part(call, terms, 0)).tensors.at(0),
                real.lower(on_part(call, terms, 1)).tensors.at(0));
  };
}

void extend_structure(Table& table) {
  table.extend_to_complex(
      "alias detach lift_fresh resolve_conj resolve_neg positive contiguous view _unsafe_view "
      "view_as reshape "
      "reshape_as flatten.using_ints ravel unflatten.int squeeze squeeze.dim squeeze.dims "
      "unsqueeze permute "
      "transpose.int swapaxes swapdims t mT numpy_T movedim.int movedim.intlist moveaxis.int "
      "moveaxis.intlist "
      "expand broadcast_to expand_as slice.Tensor narrow select.int as_strided unfold diagonal "
      "linalg_diagonal "
      "split.Tensor unsafe_split.Tensor split_with_sizes split.sizes chunk unsafe_chunk unbind.int "
      "tensor_split.sections tensor_split.indices broadcast_tensors atleast_1d atleast_2d "
      "atleast_3d "
      "view_copy permute_copy slice_copy.Tensor select_copy.int expand_copy unsqueeze_copy "
      "squeeze_copy.dims "
      "sym_size.int sym_numel sym_stride.int _assert_tensor_metadata :prims.copy_strided.default",
      as_view);
  table.extend_to_complex(
      "clone lift_fresh_copy alias_copy detach_copy _to_copy to.dtype to.device to.other type_as "
      "to.dtype_layout",
      converted_complex);
  table.extend_to_complex(
      "neg negative flip flipud fliplr roll rot90 fft_fftshift fft_ifftshift repeat tile tril triu "
      "diag diag_embed "
      "repeat_interleave.self_int repeat_interleave.self_Tensor pixel_shuffle pixel_unshuffle "
      "reflection_pad1d "
      "reflection_pad2d replication_pad1d replication_pad2d _pad_circular index.Tensor "
      "_unsafe_index.Tensor "
      "index_select gather take take_along_dim masked_select sum sum.dim_IntList mean mean.dim "
      "cumsum trace "
      "unfold_backward zero zeros_like empty_like new_zeros new_empty",
      linear_in({"self"}));
  table.extend_to_complex("zeros empty.memory_format empty_strided rand rand.generator",
                          linear_in({}));
  table.extend_to_complex("rand_like", linear_in({"self"}));
  table.extend_to_complex(
      "add.Tensor add.Scalar sub.Tensor sub.Scalar subtract.Tensor rsub.Tensor rsub.Scalar "
      "where.self "
      "where.ScalarOther where.ScalarSelf",
      linear_in({"self", "other"}));
  table.extend_to_complex(
      "copy fill.Scalar fill.Tensor full full_like new_full scalar_tensor masked_fill.Scalar "
      "masked_fill.Tensor pad "
      "constant_pad_nd",
      linear_in({"self", "value"}));
  table.extend_to_complex("cat concat concatenate stack hstack vstack dstack",
                          linear_in({"tensors"}));
  table.extend_to_complex(
      "slice_scatter select_scatter diagonal_scatter as_strided_scatter index_put "
      "_unsafe_index_put index_add "
      "index_copy scatter.src scatter_add",
      written_in_place);
  table.extend_to_complex("embedding", linear_in({"weight"}));
  table.extend_to_complex("ones ones_like new_ones eye eye.m",
                          [](const Call& call, const Definition& real) {
                            const Value own = real.lower(on_part(call, {"self"}, 0)).tensors.at(0);
                            return is_complex(call.traced_dtype.value_or(DType::Complex64))
                                       ? pairs_of({own, full_like(own, {})})
                                       : own;
                          });
  table.extend_to_complex(
      "randn randn.generator randn_like", [](const Call& call, const Definition& real) {
        const Value both = linear_in({"self"})(call, real).tensors.at(0);
        return is_complex(call.traced_dtype.value_or(DType::Complex64)) ? both / std::numbers::sqrt2
                                                                        : both;
      });
}

void extend_products(Table& table) {
  table.extend_to_complex("mul.Tensor mul.Scalar multiply.Tensor tensordot inner kron",
                          multilinear_in({"self", "other"}));
  table.extend_to_complex("outer ger", multilinear_in({"self", "vec2"}));
  table.extend_to_complex("matmul linalg_matmul mm bmm mv dot", multilinear_in({"a", "b"}));
  table.extend_to_complex("addmm baddbmm addmv", multilinear_in({"a", "b"}, {"self"}));
  table.extend_to_complex("einsum", multilinear_in({"tensors"}));
  table.extend_to_complex(
      "linear convolution conv1d conv2d conv3d conv1d.padding conv2d.padding conv_transpose1d "
      "conv_transpose2d.input",
      multilinear_in({"input", "weight"}, {"bias"}));
  table.extend_to_complex("vdot", [](const Call& call, const Definition& real) {
    Call conjugated = call.changed([](std::string_view name, const Bound& given) {
      return name == "a" && given.as<Complex>()
                 ? Bound{Complex{conjugate(given.as<Complex>()->pairs)}}
                 : given;
    });
    return multilinear_in({"a", "b"})(conjugated, real);
  });
  table.extend_to_complex("div.Tensor div.Scalar divide.Tensor true_divide.Tensor",
                          complex_quotient);
}

void extend_comparisons_and_norms(Table& table) {
  table.extend_to_complex("eq.Tensor eq.Scalar isfinite",
                          joining_parts([](Value a, Value b) { return a & b; }));
  table.extend_to_complex("ne.Tensor ne.Scalar isnan isinf",
                          joining_parts([](Value a, Value b) { return a | b; }));
  table.extend_to_complex("var var.dim var.correction",
                          joining_parts([](Value a, Value b) { return a + b; }));
  table.extend_to_complex("std std.dim std.correction", joining_parts(hypot));
  table.extend_to_complex("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim frobenius_norm.dim",
                          of_magnitudes);
  table.extend_to_complex("linalg_norm", [](const Call& call, const Definition& real) {
    // Some norms of a matrix depend on more than the magnitudes.
    const int rank = call["self"].as<Complex>() ? call["self"].as<Complex>()->pairs.rank() - 1 : 0;
    if (call.given("ord") && std::abs(call.real("ord")) == 2 &&
        reduced_axes(call, rank).size() == 2)
      fail("the singular values of a complex matrix are not supported");
    return of_magnitudes(call, real);
  });
}

Value pairs_argument(const Call& call) {
  if (!call["self"].as<Complex>()) fail("its input must be complex");
  return call["self"].as<Complex>()->pairs;
}

}  // namespace

DType part_dtype(const Call& call) {
  DType dtype = DType::Float32;
  if (call.traced_dtype && is_complex(*call.traced_dtype)) return part_of(*call.traced_dtype);
  call.changed([&](std::string_view, const Bound& given) {
    if (given.as<Complex>()) dtype = promote(dtype, given.as<Complex>()->pairs.dtype());
    return given;
  });
  return dtype;
}

Parts parts_of(Value pairs) { return {part_at(pairs, 0), part_at(pairs, 1)}; }

Value pairs_of(const Parts& parts) {
  const Shape shape =
      broadcast_shapes(*parts.real.graph, parts.real.shape(), parts.imaginary.shape());
  const int last = static_cast<int>(shape.size());
  return concat({unsqueeze(broadcast_to(parts.real, shape), last),
                 unsqueeze(broadcast_to(parts.imaginary, shape), last)},
                last);
}

Value conjugate(Value pairs) {
  const auto [real, imaginary] = parts_of(pairs);
  return pairs_of({real, -imaginary});
}

Parts parts_of(const Call& call, std::string_view name, DType dtype) {
  return {value_of(call.graph, part_of_operand(call[name], 0, dtype), dtype),
          value_of(call.graph, part_of_operand(call[name], 1, dtype), dtype)};
}

Value with_parts_axis(const Call& call, std::string_view name) {
  if (const auto* tensor = call[name].as<Complex>()) return tensor->pairs;
  return unsqueeze(widen(call.tensor(name)), call.tensor(name).rank());
}

void define_complex_numbers(Table& table) {
  using C = const Call&;
  using D = const Definition&;
  extend_structure(table);
  extend_products(table);
  extend_comparisons_and_norms(table);
  define_complex_functions(table);

  table.define_complex("complex", "real imag",
                       [](C call) { return pairs_of({call.tensor("real"), call.tensor("imag")}); });
  table.define_complex("polar", "abs angle", [](C call) {
    return pairs_of(polar(call.tensor("abs"), call.tensor("angle")));
  });
  table.define_complex("view_as_real", "self", pairs_argument, Aliasing::Always);
  table.define_complex(
      "view_as_complex", "self", [](C call) { return call.tensor("self"); }, Aliasing::Always);
  table.define_copies("view_as_real view_as_complex");
  const auto part_view = [](C call, int which) {
    const Value pairs = pairs_argument(call);
    return select(pairs, pairs.rank() - 1, which);
  };
  table.define_complex(
      "imag", "self", [=](C call) { return part_view(call, 1); }, Aliasing::Always);
  table.extend_to_complex("real", [=](C call, D) { return part_view(call, 0); });
  table.extend_to_complex("conj _conj", [](C call, D) {
    return Results(pairs_argument(call), {conjugate, conjugate});
  });
  table.extend_to_complex("mH adjoint matrix_H", [](C call, D) {
    const auto adjoint = [](Value z) {
      return conjugate(z.rank() < 3 ? z : transpose(z, z.rank() - 3, z.rank() - 2));
    };
    return Results(pairs_argument(call), {adjoint, adjoint});
  });
  table.define("_neg_view", "self", [](C call) {
    const auto negated = [](Value x) { return -x; };
    return Results(call.tensor("self"), {negated, negated});
  });
}

}  // namespace pumice::ops
