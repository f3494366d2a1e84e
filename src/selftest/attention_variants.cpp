// Attention's optional features: each alone in every form that has it, and then in combinations.
#include <fmt/format.h>

#include <limits>

#include "selftest/attention_check.h"

namespace treadle::selftest {
namespace {

using Form = AttentionProblem::Form;
using Sharing = AttentionProblem::Sharing;

/// Leaves out what the device declines.
void add(Suite& suite, const std::string& group, const AttentionProblem& problem, Lengths lengths,
         const std::string& force = {}) {
  const bool suits_metal =
      problem.pool_dtype != DType::e4m3 && std::max(problem.head_dim, problem.value_dim) <= 256;
  if (suite.device_kind != DeviceKind::metal || suits_metal) {
    add_attention_case(suite, "variants/" + group, problem, std::move(lengths), force);
  }
}

/// Decode steps, prefill chunks, empty sequences and one with more queries than keys.
const Lengths kMixed = {{1, 70}, {0, 9}, {33, 33}, {3, 0}, {1, 1}, {5, 2}, {20, 150}};
const Lengths kSteps = {{1, 1}, {1, 17}, {1, 0}, {1, 64}, {1, 300}};

void add_paged(Suite& suite, const std::string& group, AttentionProblem problem) {
  problem.causal = true;
  problem.form = Form::paged;
  add(suite, group, problem, kSteps);
  add(suite, group, problem, {{1, 3}, {1, 4100}});
  add(suite, group + "/split", problem, kSteps, "splits=3");
  problem.form = Form::ragged;
  add(suite, group, problem, kMixed);
  add(suite, group, problem, {{1, 600}, {260, 515}});
  add(suite, group, problem, {{40, 3000}});
}

void add_all_forms(Suite& suite, const std::string& group, AttentionProblem problem) {
  add_paged(suite, group, problem);
  add(suite, group, problem, Lengths(2, {37, 70}));
  problem.causal = true;
  add(suite, group, problem, Lengths(2, {300, 433}));
  problem.form = Form::packed;
  add(suite, group, problem, kMixed);
}

void add_scores(Suite& suite) {
  const std::pair<const char*, AttentionProblem> problems[] = {
      {"sinks", {.sinks = true}},
      {"alibi", {.alibi = Sharing::by_each}},
      {"relative_bias", {.relative_radius = 24}},
      {"all_scores",
       {.dtype = DType::f32, .sinks = true, .alibi = Sharing::by_all, .relative_radius = 5}}};
  for (auto [group, problem] : problems) {
    add_all_forms(suite, group, problem);
    problem.form = Form::encoder;
    add(suite, group, problem, {{9}, {70}, {0}, {140}});
  }
  add_all_forms(suite, "sinks/window",
                {.heads = 16, .window = {31, 0}, .sinks = true, .drop_hidden_pages = true});
  for (const auto& [group, problem] : {problems[0], problems[1], problems[2]}) {
    AttentionProblem large = problem;
    large.heads = 16;
    large.head_dim = 128;
    large.causal = true;
    add(suite, group, large, Lengths(2, {700, 700}));
  }
  add(suite, "all_scores/masked",
      {.softcap = 3.0F,
       .mask = DType::boolean,
       .sinks = true,
       .alibi = Sharing::by_all,
       .relative_radius = 7},
      Lengths(2, {37, 70}));
  add(suite, "sinks/fault",
      {.form = Form::ragged, .sinks = true, .fault = AttentionProblem::Fault::page_negative},
      {{9, 20}, {1, 3}, {40, 90}});
}

/// Blocks of keys near the diagonal and far to both sides of it, in tiles of every shape.
void add_relative_biases(Suite& suite) {
  add(suite, "relative_bias/constant", {.relative_radius = 0}, Lengths(2, {37, 70}));
  add(suite, "relative_bias/wide", {.relative_radius = 511}, Lengths(1, {140, 200}));
  const Lengths lengths(2, {530, 700});
  for (const int heads : {2, 6, 8}) {
    for (const char* force : {"math_warpgroups=1", "math_warpgroups=3", "math_warpgroups=4"}) {
      add(suite, fmt::format("relative_bias/far/{}", force),
          {.heads = heads, .relative_radius = 33}, lengths, force);
    }
  }
  add(suite, "relative_bias/far", {.head_dim = 256, .relative_radius = 130}, lengths);
  add(suite, "relative_bias/far", {.dtype = DType::f16, .relative_radius = 1}, lengths, "splits=3");
  add(suite, "relative_bias/additive_mask", {.mask = DType::bf16, .relative_radius = 20}, lengths);
  add(suite, "relative_bias/boolean_mask", {.mask = DType::boolean, .relative_radius = 20},
      lengths);
  for (const float farthest : {-std::numeric_limits<float>::infinity(), -1e9F, 60.0F}) {
    add(suite, fmt::format("relative_bias/ends_at_{:g}", farthest),
        {.relative_radius = 41, .farthest_bias = farthest}, lengths);
  }
  add(suite, "relative_bias/window", {.window = {300, 200}, .relative_radius = 20}, lengths);
  add(suite, "relative_bias/alibi",
      {.causal = true, .sinks = true, .alibi = Sharing::by_all, .relative_radius = 20}, lengths);
  add(suite, "relative_bias/rotated", {.form = Form::encoder, .relative_radius = 20},
      Lengths(40, {500}));
}

/// Keys on both sides of the diagonal, which Hopper's kernel takes out of order.
void add_bidirectional_alibi(Suite& suite) {
  const Lengths lengths(2, {530, 700});
  AttentionProblem problem{.heads = 8, .kv_heads = 8, .alibi = Sharing::by_each};
  for (const char* force : {"math_warpgroups=2", "math_warpgroups=4", "splits=3"}) {
    add(suite, fmt::format("alibi/ahead/{}", force), problem, lengths, force);
  }
  add(suite, "alibi/ahead", problem, Lengths(1, {700, 300}));
  problem.dtype = DType::f16;
  problem.window = {300, 200};
  add(suite, "alibi/ahead/window", problem, lengths);
  problem.form = Form::ragged;
  add(suite, "alibi/ahead/window", problem, {{260, 900}, {0, 9}, {40, 0}, {300, 300}});
  for (const DType mask : {DType::boolean, DType::bf16}) {
    add(suite, fmt::format("alibi/ahead/{}_padding", to_string(mask)),
        {.mask = mask,
         .mask_for_each_sequence = true,
         .mask_is_padding = true,
         .alibi = Sharing::by_all},
        Lengths(4, {530, 700}));
  }
}

void add_head_sizes(Suite& suite) {
  add_all_forms(suite, "values_128", {.head_dim = 192, .value_dim = 128});
  add_all_forms(suite, "values_72", {.dtype = DType::f16, .head_dim = 20, .value_dim = 72});
  add_all_forms(suite, "large_heads", {.heads = 8, .kv_heads = 1, .head_dim = 512});
  add_all_forms(suite, "large_heads",
                {.dtype = DType::f32, .heads = 2, .kv_heads = 1, .head_dim = 320});
  AttentionProblem latent{.heads = 16,
                          .kv_heads = 1,
                          .head_dim = 576,
                          .value_dim = 512,
                          .latent = true,
                          .page_size = 64};
  add_all_forms(suite, "latent", latent);
  add_all_forms(suite, "latent", {.head_dim = 48, .value_dim = 32, .latent = true});
  latent.form = Form::paged;
  latent.heads = 128;
  add(suite, "latent", latent, kSteps);
}

/// The ways in which a GPU shares out heads too wide for one warp's registers.
void add_wide_heads(Suite& suite) {
  using Fault = AttentionProblem::Fault;
  const AttentionProblem latent{.form = Form::ragged,
                                .heads = 24,
                                .kv_heads = 1,
                                .head_dim = 576,
                                .causal = true,
                                .value_dim = 512,
                                .latent = true};
  const Lengths lengths = {{1, 70}, {40, 333}, {2, 900}};
  AttentionProblem problem = latent;
  add(suite, "wide/decode", problem, lengths, "route=decode");
  add(suite, "wide/prefill", problem, lengths, "route=prefill");
  add(suite, "wide/portable", problem, lengths, "family=portable");
  problem.nan_neighbours = true;
  add(suite, "wide/nan_neighbours", problem, lengths);
  for (const Fault fault :
       {Fault::page_beyond_pool, Fault::length_negative, Fault::q_starts_backwards}) {
    problem = latent;
    problem.fault = fault;
    for (const char* route : {"decode", "prefill"}) {
      add(suite, fmt::format("wide/fault_{}_{}", static_cast<int>(fault), route), problem, lengths,
          fmt::format("route={}", route));
    }
  }
  add_paged(suite, "wide/all_scores",
            {.dtype = DType::f16,
             .heads = 6,
             .head_dim = 264,
             .window = {150, 0},
             .softcap = 20.0F,
             .value_dim = 328,
             .sinks = true,
             .alibi = Sharing::by_each,
             .relative_radius = 9,
             .tree_size = 7,
             .page_size = 8,
             .pools = 2,
             .drop_hidden_pages = true});
  add(suite, "wide/masked", {.head_dim = 512, .mask = DType::boolean}, Lengths(2, {150, 200}));
  add(suite, "wide/encoder", {.form = Form::encoder, .heads = 2, .head_dim = 512}, {{70}, {140}});
  add(suite, "wide/long", {.heads = 16, .head_dim = 512, .causal = true}, Lengths(1, {1100, 1100}));
  problem = latent;
  problem.form = Form::paged;
  add(suite, "wide/many", problem, Lengths(300, {1, 130}));
}

void add_pools(Suite& suite) {
  const AttentionProblem fp8{
      .head_dim = 128, .pool_dtype = DType::e4m3, .scales = Sharing::by_each};
  add_paged(suite, "fp8", fp8);
  add_paged(
      suite, "fp8",
      {.dtype = DType::f16, .pool_dtype = DType::e4m3, .scales = Sharing::by_all, .sinks = true});
  add_paged(suite, "fp8", {.dtype = DType::f32, .head_dim = 40, .pool_dtype = DType::e4m3});
  // Heads of half a line, which Hopper reads in pairs, with a row tile that is full or is not.
  for (const int heads : {12, 32}) {
    add_paged(
        suite, "fp8/paired_heads",
        {.heads = heads, .kv_heads = 4, .pool_dtype = DType::e4m3, .scales = Sharing::by_each});
  }
  // Queries far outside f16's range, which CUDA's decode kernel multiplies in.
  add_paged(suite, "fp8/huge_queries",
            {.scale = 1e-13F, .pool_dtype = DType::e4m3, .q_deviation = 1e12F});
  add_paged(suite, "fp8/tiny_queries",
            {.scale = 1e11F, .pool_dtype = DType::e4m3, .q_deviation = 1e-12F});
  add_paged(suite, "fp8/unaligned",
            {.head_dim = 22,
             .pool_dtype = DType::e4m3,
             .kv_layout = {.padding = 1, .offset = 1},
             .page_size = 7});
  add_paged(suite, "fp8/latent",
            {.heads = 16,
             .kv_heads = 1,
             .head_dim = 576,
             .value_dim = 512,
             .latent = true,
             .pool_dtype = DType::e4m3,
             .scales = Sharing::by_all});
  AttentionProblem listed = fp8;
  listed.form = Form::paged;
  listed.pools = 3;
  add(suite, "fp8/pools", listed, kSteps);
  add_paged(suite, "f16_pools", {.dtype = DType::f32, .pool_dtype = DType::f16});
  add_paged(suite, "bf16_pools", {.dtype = DType::f32, .pool_dtype = DType::bf16, .pools = 2});
}

void add_trees(Suite& suite) {
  AttentionProblem problem{.form = Form::paged, .causal = true, .tree_size = 5};
  add(suite, "tree", problem, {{5, 5}, {5, 66}, {5, 3}, {5, 700}});
  add(suite, "tree/split", problem, {{5, 5}, {5, 66}, {5, 200}}, "splits=3");
  problem.tree_size = 64;
  problem.tree_for_each_sequence = true;
  add(suite, "tree", problem, {{64, 64}, {64, 150}});
  add_paged(suite, "tree/biased",
            {.window = {9, 0},
             .alibi = Sharing::by_all,
             .relative_radius = 4,
             .tree_size = 24,
             .tree_for_each_sequence = true,
             .page_size = 4,
             .drop_hidden_pages = true});
}

void add_shared_prefixes(Suite& suite) {
  AttentionProblem problem{
      .form = Form::paged, .heads = 8, .head_dim = 128, .causal = true, .shared_pages = 40};
  Lengths lengths;
  for (int number = 0; number < 40; ++number) {
    lengths.push_back({1, number == 11 ? 100 : 640 + number * 7});
  }
  add(suite, "shared_prefixes", problem, lengths);
  add(suite, "shared_prefixes/portable", problem, lengths, "family=portable");
  add(suite, "shared_prefixes/many_works", problem, lengths, "prefix_works=300");
  AttentionProblem biased = problem;
  biased.heads = 14;
  biased.alibi = Sharing::by_each;
  biased.relative_radius = 200;
  add(suite, "shared_prefixes/biases", biased, lengths);
  AttentionProblem crowded = problem;
  crowded.heads = crowded.kv_heads = 40;
  crowded.head_dim = 64;
  crowded.shared_pages = 17;
  add(suite, "shared_prefixes/many_works", crowded, Lengths(44, {1, 300}));
  crowded.kv_heads = 1;
  add(suite, "shared_prefixes/one_kv_head", crowded, Lengths(9, {1, 300}));
  AttentionProblem strided = problem;
  strided.q_layout = {.padding = 8};
  strided.softcap = 5.0F;
  strided.tree_size = 3;
  add(suite, "shared_prefixes/capped_tree", strided, Lengths(6, {1, 641}));
  AttentionProblem narrow = problem;
  narrow.pool_dtype = DType::e4m3;
  narrow.alibi = Sharing::by_each;
  add(suite, "shared_prefixes/fp8", narrow, lengths);
  for (const int head_dim : {72, 256}) {
    AttentionProblem other = problem;
    other.dtype = DType::f16;
    other.head_dim = head_dim;
    other.heads = other.kv_heads;
    add(suite, "shared_prefixes", other, Lengths(head_dim > 128 ? 5 : 70, {1, 700}));
  }
  AttentionProblem mixed = problem;
  mixed.form = Form::ragged;
  mixed.page_size = 12;
  add(suite, "shared_prefixes", mixed,
      {{1, 500}, {1, 490}, {30, 600}, {1, 700}, {1, 480}, {1, 481}});
  problem.call = Call::graph;
  problem.sinks = true;
  add(suite, "shared_prefixes/graph", problem, lengths);
  add_paged(suite, "shared_prefixes/window",
            {.window = {100, 0}, .alibi = Sharing::by_each, .shared_pages = 3});
}

void add_rotations(Suite& suite) {
  for (const DType dtype : {DType::bf16, DType::f32}) {
    const Lengths lengths = {{9}, {70}, {140}};
    add(suite, "partial_rotation", {.form = Form::encoder, .dtype = dtype, .rotary_dim = 16},
        lengths);
    add(suite, "interleaved", {.form = Form::encoder, .dtype = dtype, .interleaved = true},
        lengths);
    add(suite, "interleaved",
        {.form = Form::encoder,
         .dtype = dtype,
         .head_dim = 33,
         .rotary_dim = 10,
         .interleaved = true},
        lengths);
  }
}

void add_random(Suite& suite, int seed) {
  Random random(seed + 1000);
  AttentionProblem problem{.form = static_cast<Form>(seed % 4),
                           .dtype = kFloatingTypes[random.between(0, 2)]};
  const bool is_paged = problem.form == Form::paged || problem.form == Form::ragged;
  problem.kv_heads = random.pick({1, 2, 3});
  problem.heads = problem.kv_heads * random.pick({1, 2, 5});
  problem.head_dim = random.pick({7, 32, 64, 72, 128, 264});
  problem.value_dim = random.pick({0, 0, 5, 24, 64, 136});
  problem.latent = problem.value_width() < problem.head_dim && random.chance(0.5);
  problem.causal = random.chance(0.7);
  problem.softcap = random.pick({0.0F, 0.0F, 8.0F});
  problem.window.left = random.pick({-1, -1, 0, 37});
  problem.sinks = random.chance(0.5);
  problem.alibi = random.pick({Sharing::none, Sharing::none, Sharing::by_all, Sharing::by_each});
  if (random.chance(0.3)) {
    problem.relative_radius = random.pick({1, 16, 100});
  }
  if (is_paged) {
    problem.page_size = random.pick({1, 3, 16, 64});
    problem.tree_size = problem.causal ? random.pick({0, 0, 3, 30}) : 0;
    if (random.chance(0.5)) {
      problem.pool_dtype = DType::e4m3;
      problem.scales = random.pick({Sharing::none, Sharing::by_all, Sharing::by_each});
    }
  }
  problem.call = random.pick({Call::planned, Call::direct, Call::graph});
  const std::int64_t most_q = random.pick({1, 4, 70});
  Lengths lengths(3, {random.between(1, most_q), random.between(1, 200)});
  if (problem.form != Form::dense) {
    lengths[0].kv = random.between(0, 200);
    lengths[1].q = problem.form == Form::paged ? lengths[1].q : random.between(0, most_q);
  }
  add(suite, fmt::format("random/{}", seed), problem, lengths);
}

/// That the results are right. The cases under invariance/ show that they are the same.
void add_invariant(Suite& suite) {
  const std::pair<const char*, AttentionProblem> problems[] = {
      {"", {.head_dim = 128}},
      {"/window",
       {.dtype = DType::f32,
        .window = {100, 0},
        .sinks = true,
        .page_size = 4,
        .drop_hidden_pages = true}},
      {"/fp8", {.head_dim = 80, .pool_dtype = DType::e4m3, .pools = 2}}};
  for (auto [name, problem] : problems) {
    problem.batch_invariant = true;
    add_paged(suite, fmt::format("invariant{}", name), problem);
  }
  using Fault = AttentionProblem::Fault;
  for (const auto& [name, fault] : {std::pair("page", Fault::page_beyond_pool),
                                    {"length", Fault::length_negative},
                                    {"starts", Fault::q_starts_backwards}}) {
    add(suite, fmt::format("invariant/bad_{}", name),
        {.form = Form::ragged, .causal = true, .fault = fault, .batch_invariant = true},
        {{1, 20}, {2, 3}, {2, 900}});
  }
}

}  // namespace

void add_attention_variants(Suite& suite) {
  if (suite.device_kind != DeviceKind::metal) {
    add_invariant(suite);
  }
  add_scores(suite);
  add_head_sizes(suite);
  add_relative_biases(suite);
  add_bidirectional_alibi(suite);
  add_wide_heads(suite);
  add_pools(suite);
  add_trees(suite);
  add_shared_prefixes(suite);
  add_rotations(suite);
  // On a GPU each random case is one more kernel to compile.
  for (int seed = 0; seed < (suite.device_kind == DeviceKind::cpu ? 160 : 24); ++seed) {
    add_random(suite, seed);
  }
}

}  // namespace treadle::selftest
