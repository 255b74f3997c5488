#include "cpu/plane_gradients.h"

#include <numeric>

#include "cpu/sums.h"

namespace fastdw::cpu {

PlaneGradients::PlaneGradients(const Kernels& kernels, const Geometry& g, const Fusion& fusion,
                               const PlaneFilter& filter, const Tensors& t, Index planes,
                               Index lead)
    : kernels_(kernels), g_(g), activation_(fusion.input), filter_(filter), t_(t), lead_(lead) {
  const Index floats = round_up(planes * taps(g), kernels.lanes) * kernels.lanes;
  std::fill_n(sums_ = buffer_.reserve(floats), floats, 0.0f);
}

void PlaneGradients::expect(const Span& span, Lookahead& lookahead) const {
  if (t_.grad_filters || gated_) inputs_.expect(span, lookahead);
  if (t_.grad_input && !is_one_row(g_)) target_.expect(span, lookahead);
}

const char* PlaneGradients::ahead_of(const PlaneWindow& window, const Span& span,
                                     bool whole) const {
  return lead_ ? window.address(span.planes.begin + lead_) : window.ahead(span, whole);
}

void PlaneGradients::add(const PlaneFilter::Part& part, Range planes, Planes grad, float* partial,
                         Lookahead& lookahead, std::pair<const char*, const char*> ahead) {
  const Span span = {planes, part.target};
  const Index count = length(planes), first = planes.begin % g_.channels, lanes = kernels_.lanes;
  const Index size = element_size(g_.dtype), passes = !!t_.grad_input + !!t_.grad_filters;
  Prefetch& prefetch = lookahead.spread_over(passes * count * filter_.steps(part));
  const Planes input = t_.grad_filters || gated_ ? inputs_.read(span) : Planes{};
  if (t_.grad_input) {
    const Planes result = target_.open(span, filter_.overruns());
    filter_.convolve(part, count, grad, result, t_.filters + first * taps(g_), nullptr, prefetch,
                     {ahead.first, ahead_of(target_, span, false), size});
    if (gated_) {
      map_flat(kernels_, kernels_.pass_back[0][static_cast<int>(activation_)], span, result, input,
               result);
    }
    target_.write();
  }
  if (t_.grad_filters) {
    filter_.correlate(part, count, grad, activated(kernels_, activation_, span, input, values_),
                      sums_, prefetch, {ahead.second, ahead_of(inputs_, span, gated_), size});
    kernels_.add_lanes(partial + first * taps(g_), sums_, count * taps(g_));
  }
  if (!t_.grad_bias) return;
  const Index own = part.share_end - part.source.begin;
  for (Index plane = 0; plane < count; ++plane) {
    const float* terms = grad.from(plane).origin + part.source.begin;
    kernels_.add_up[0](sums_ + plane * lanes, terms, lanes, own / lanes);
    sums_[plane * lanes] += std::accumulate(terms + own / lanes * lanes, terms + own, 0.0f);
  }
  kernels_.add_lanes(partial + g_.channels * taps(g_) + first, sums_, count);
}

void PlaneGradients::finish(const Kernels& kernels, const Geometry& g, const Fusion& fusion,
                            const Tensors& t, float* partials, Index step, Index count) {
  const Index weights = g.channels * taps(g);
  add_slabs(kernels, partials, partial_size(kernels, g), step, count);
  if (t.grad_filters) {
    move_flat(kernels, kernels.unstage, filter_dtype(g, fusion), t.grad_filters, 0, weights,
              partials);
  }
  if (t.grad_bias)
    move_flat(kernels, kernels.unstage, g.dtype, t.grad_bias, 0, g.channels, partials + weights);
}

}  // namespace fastdw::cpu
