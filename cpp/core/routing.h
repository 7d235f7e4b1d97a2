// Top-k routing of one token, by a team of lanes: one CPU thread or one CUDA warp.
#pragma once

#include "core/math.h"
#include "core/view.h"
#include "moekern/enums.h"

namespace moekern {

constexpr int kMaxExperts = 4096;

struct RouteCall {
  i64 tokens;
  int experts, top_k, groups, kept_groups;
  View logits, bias, weights, indices, replay;
  Score score;
  BiasTarget bias_on;
  GroupScore group_score;
  bool renormalize;
  float scale;

  // Words of scratch for one token: scores, keys and the groups' keys.
  MOEKERN_INLINE int scratch_words() const { return 2 * experts + groups; }
};

// Sorts as the floats do. NaN is the highest, so that it reaches the weights, and 0 lies below
// minus infinity, for what must not be chosen.
MOEKERN_INLINE u32 key_of(float value) {
  const u32 bits = bit_cast<u32>(value + 0.f);  // -0 ties with 0
  return value != value ? ~0u : bits >> 31 ? ~bits : bits | 0x80000000;
}
MOEKERN_INLINE float value_of_key(u32 key) {
  return bit_cast<float>(key >> 31 ? key & 0x7fffffff : ~key);
}

// A Team has `lane`, `kLanes`, `sync()`, and `max(u32)` and `sum(float)` over its lanes.
template <class Team>
class Router {
 public:
  MOEKERN_INLINE Router(const RouteCall& call, Team team, u32* scratch)
      : call_(call),
        team_(team),
        scores_(reinterpret_cast<float*>(scratch)),
        keys_(scratch + call.experts),
        group_keys_(scratch + 2 * call.experts) {}

  MOEKERN_INLINE void operator()(i64 token) {
    const RouteCall& c = call_;
    score(token);
    if (c.kept_groups < c.groups) drop_groups();
    float total = 0;
    for (int slot = 0; slot < c.top_k; ++slot) {
      const int expert = take_best(keys_, c.experts);
      total += scores_[expert];
      if (slot % Team::kLanes != team_.lane) continue;
      c.indices.template as<int>(token, slot) = expert;
      c.weights.template as<float>(token, slot) = scores_[expert];
      if (c.replay) c.replay.template as<int16_t>(token, slot) = expert;
    }
    const float divisor = c.renormalize ? total + 1e-20f : 1;
    for (int slot = team_.lane; slot < c.top_k; slot += Team::kLanes) {
      float& weight = c.weights.template as<float>(token, slot);
      weight = weight / divisor * c.scale;
    }
    team_.sync();
  }

 private:
  template <class Visit>
  MOEKERN_INLINE void for_each(int count, Visit visit) const {
    for (int i = team_.lane; i < count; i += Team::kLanes) visit(i);
  }

  MOEKERN_INLINE void score(i64 token) {
    const RouteCall& c = call_;
    const int experts = c.experts;
    float* const scores = scores_;
    u32* const keys = keys_;
    const View logits = c.logits, bias = c.bias;
    for_each(experts, [&](int e) { scores[e] = logits.load(token, e); });
    // Every score rises with its logit, and logits do not tie when scores saturate.
    const bool by_logit = c.bias_on == BiasTarget::Logit || (!bias && c.kept_groups == c.groups);
    const auto set_keys = [&] {
      for_each(experts, [&](int e) { keys[e] = key_of(scores[e] + bias.load_or(0, e)); });
    };
    if (by_logit) set_keys();
    if (c.score == Score::Softmax) {
      u32 top = 0;
      for_each(experts, [&](int e) { top = greater(top, key_of(scores[e])); });
      const float peak = value_of_key(team_.max(top));
      for_each(experts, [&](int e) { scores[e] = exp2_of((scores[e] - peak) * kLog2E); });
      float sum = 0;
      for_each(experts, [&](int e) { sum += scores[e]; });
      sum = team_.sum(sum);
      for_each(experts, [&](int e) { scores[e] /= sum; });
    } else if (c.score == Score::Sigmoid) {
      for_each(experts, [&](int e) { scores[e] = sigmoid(scores[e]); });
    } else if (c.score == Score::SqrtSoftplus) {
      for_each(experts, [&](int e) {
        scores[e] = sqrtf(greater(scores[e], 0.f) + log1pf(expf(-fabsf(scores[e]))));
      });
    }
    if (!by_logit) set_keys();
    team_.sync();
  }

  // Returns the lowest index that holds the highest key, and clears that key.
  MOEKERN_INLINE int take_best(u32* keys, int count) {
    u32 best = 0, nearness = 0;
    for_each(count, [&](int i) { best = greater(best, keys[i]); });
    best = team_.max(best);
    for_each(count, [&](int i) { nearness = greater(nearness, keys[i] == best ? ~u32(i) : 0); });
    const int index = ~team_.max(nearness);
    if (index % Team::kLanes == team_.lane) keys[index] = 0;
    return index;
  }

  MOEKERN_INLINE void drop_groups() {
    const RouteCall& c = call_;
    const int size = c.experts / c.groups;
    const bool two = c.group_score == GroupScore::Top2 && size > 1;
    for_each(c.groups, [&](int group) {
      u32 first = 0, second = 0;
      for (int e = group * size; e < (group + 1) * size; ++e) {
        second = greater(second, lesser(first, keys_[e]));
        first = greater(first, keys_[e]);
      }
      group_keys_[group] = two ? key_of(value_of_key(first) + value_of_key(second)) : first;
    });
    for (int i = 0; i < c.kept_groups; ++i) take_best(group_keys_, c.groups);
    team_.sync();
    for_each(c.experts, [&](int e) {
      if (group_keys_[e / size] != 0) keys_[e] = 0;
    });
  }

  const RouteCall& call_;
  Team team_;
  float* scores_;
  u32 *keys_, *group_keys_;
};

}  // namespace moekern
