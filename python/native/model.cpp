// The engine, in the plainest types. python/treadle/_model.py gives it its Python shape.
#include "treadle/model.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <chrono>
#include <memory>
#include <mutex>
#include <utility>

#include "arguments.h"

namespace treadle::python {
namespace {

using Ids = std::vector<std::int32_t>;

/// A callback for the engine that calls `listener`, if there is one. It also lets Ctrl-C abandon a
/// long call, since the engine passes a callback's exception through.
auto calling(nb::handle listener) {
  return [listener](auto... values) {
    const WithGil held;
    if (PyErr_CheckSignals() != 0) {
      throw nb::python_error();
    }
    if (listener && !listener.is_none()) {
      listener(values...);
    }
  };
}

nb::object to_numpy(std::vector<float> values) {
  auto owned = std::make_unique<std::vector<float>>(std::move(values));
  const nb::capsule owner(owned.get(), [](void* pointer) noexcept {
    delete static_cast<std::vector<float>*>(pointer);
  });
  std::vector<float>& kept = *owned.release();
  return nb::ndarray<nb::numpy, float>(kept.data(), {kept.size()}, owner).cast();
}

ModelOptions model_options(const nb::dict& keywords) {
  Arguments arguments("Model", keywords);
  ModelOptions options;
  arguments.read("device", options.device);
  arguments.read("dtype", options.dtype);
  arguments.read("cache_dtype", options.cache_dtype);
  arguments.read("revision", options.revision);
  arguments.read("max_context", options.max_context);
  arguments.read("cache_tokens", options.cache_tokens);
  arguments.read("max_batch", options.max_batch);
  arguments.read("max_step_tokens", options.max_step_tokens);
  arguments.read("reuse_prefixes", options.reuse_prefixes);
  arguments.read("quantize", options.quantize);
  arguments.read("quantize_group_size", options.quantize_group_size);
  arguments.read("round_activations", options.round_activations);
  arguments.read("batch_invariant", options.batch_invariant);
  arguments.read("draft", options.draft);
  arguments.read("max_drafts", options.max_drafts);
  options.on_download = calling(arguments.take("on_download"));
  arguments.refuse_unknown();
  return options;
}

ChatOptions chat_options(const nb::dict& keywords) {
  Arguments arguments("chat", keywords);
  ChatOptions options;
  arguments.read("add_generation_prompt", options.add_generation_prompt);
  arguments.read("allow_special_tokens", options.allow_special_tokens);
  arguments.read("variables_json", options.variables_json);
  arguments.read("continue_final_message", options.continue_final_message);
  arguments.read("max_prompt_tokens", options.max_prompt_tokens);
  options.on_warning = calling(arguments.take("on_warning"));
  arguments.refuse_unknown();
  return options;
}

GenerateOptions generate_options(const nb::dict& keywords) {
  Arguments arguments("generate", keywords);
  GenerateOptions options;
  arguments.read("max_tokens", options.max_tokens);
  arguments.read("temperature", options.temperature);
  arguments.read("top_k", options.top_k);
  arguments.read("top_p", options.top_p);
  arguments.read("min_p", options.min_p);
  arguments.read("seed", options.seed);
  arguments.read("stop", options.stop);
  arguments.read("logprobs", options.logprobs);
  arguments.read("ignore_end_tokens", options.ignore_end_tokens);
  arguments.read("repetition_penalty", options.repetition_penalty);
  arguments.read("presence_penalty", options.presence_penalty);
  arguments.read("frequency_penalty", options.frequency_penalty);
  arguments.read("logit_bias", options.logit_bias);
  arguments.read("top_logprobs", options.top_logprobs);
  arguments.read("n", options.n);
  arguments.read("stop_token_ids", options.stop_token_ids);
  arguments.read("json_schema", options.json_schema);
  arguments.read("regex", options.regex);
  arguments.read("choices", options.choices);
  arguments.read("structure", options.structure_json);
  arguments.read("keep_special_tokens", options.keep_special_tokens);
  arguments.refuse_unknown();
  return options;
}

/// What EmbedOptions and RerankOptions share.
template <typename Options>
void read_prompt_and_progress(Arguments& arguments, Options& options) {
  arguments.read("prompt_name", options.prompt_name);
  arguments.read("prompt", options.prompt);
  options.on_progress = calling(arguments.take("on_progress"));
}

EmbedOptions embed_options(const nb::dict& keywords) {
  Arguments arguments("embed", keywords);
  EmbedOptions options;
  arguments.read("pooling", options.pooling);
  arguments.read("normalize", options.normalize);
  read_prompt_and_progress(arguments, options);
  arguments.refuse_unknown();
  return options;
}

RerankOptions rerank_options(const nb::dict& keywords) {
  Arguments arguments("rerank", keywords);
  RerankOptions options;
  read_prompt_and_progress(arguments, options);
  arguments.refuse_unknown();
  return options;
}

nb::dict to_dict(const ModelInfo& info, const std::string& device) {
  nb::dict fields;
  fields["kind"] = info.kind == ModelKind::generator  ? "generator"
                   : info.kind == ModelKind::embedder ? "embedder"
                                                      : "reranker";
  fields["architecture"] = info.architecture;
  fields["device"] = device;
  fields["dtype"] = to_string(info.dtype);
  fields["layers"] = info.layers;
  fields["hidden_size"] = info.hidden_size;
  fields["mlp_size"] = info.mlp_size;
  fields["heads"] = info.heads;
  fields["kv_heads"] = info.kv_heads;
  fields["head_dim"] = info.head_dim;
  fields["vocabulary_size"] = info.vocabulary_size;
  fields["embedding_size"] = info.embedding_size;
  fields["max_context"] = info.max_context;
  fields["parameters"] = info.parameters;
  fields["weight_bytes"] = info.weight_bytes;
  fields["cache_bytes_per_token"] = info.cache_bytes_per_token;
  fields["has_chat_template"] = info.has_chat_template;
  fields["quantization"] = info.quantization;
  fields["weight_bytes_per_step"] = info.weight_bytes_per_step;
  fields["cache_dtype"] = info.cache_dtype == DType::e4m3 ? "fp8" : to_string(info.cache_dtype);
  fields["experts"] = info.experts;
  fields["active_experts"] = info.active_experts;
  fields["expert_bytes"] = info.expert_bytes;
  return fields;
}

nb::dict read_stats(const Model& model) {
  const ModelStats stats = without_gil([&] { return model.stats(); });
  nb::dict fields;
  fields["running_requests"] = stats.running_requests;
  fields["waiting_requests"] = stats.waiting_requests;
  fields["cache_tokens"] = stats.cache_tokens;
  fields["free_cache_tokens"] = stats.free_cache_tokens;
  fields["steps"] = stats.steps;
  fields["preemptions"] = stats.preemptions;
  fields["recorded_graphs"] = stats.recorded_graphs;
  fields["drafted_tokens"] = stats.drafted_tokens;
  fields["accepted_tokens"] = stats.accepted_tokens;
  return fields;
}

/// `source` is a model's name, or with `random_weights` the text of a config.
Model load(const std::string& source, bool random_weights, const nb::dict& keywords) {
  const ModelOptions options = model_options(keywords);
  const WithoutGil released;
  return random_weights ? Model::with_random_weights(source, options) : Model(source, options);
}

nb::dict inspect(const std::string& name, const nb::dict& keywords) {
  const ModelOptions options = model_options(keywords);
  return to_dict(without_gil([&] { return Model::inspect(name, options); }), options.device);
}

/// Binds one of the functions that take a text and ChatOptions.
template <auto kMember>
auto with_chat_options(const Model& model, std::string_view text, const nb::dict& keywords) {
  const ChatOptions options = chat_options(keywords);
  return without_gil([&] { return (model.*kMember)(text, options); });
}

/// Tells event loops that a request has output, without the GIL: see _wakeups.py.
class Waker {
 public:
  /// The next wake() writes `ticket` to `pipe`, which must stay open until remove().
  void add(int pipe, std::uint64_t ticket) {
    const std::lock_guard lock(mutex_);
    pipes_.emplace(ticket, pipe);
  }

  void remove(std::uint64_t ticket) {
    const std::lock_guard lock(mutex_);
    pipes_.erase(ticket);
  }

  void wake() {
    const std::lock_guard lock(mutex_);
    for (const auto& [ticket, pipe] : pipes_) {
      // A full pipe drops the ticket, and its reader then wakes everyone.
      [[maybe_unused]] const auto written = write(pipe, &ticket, sizeof ticket);
    }
    pipes_.clear();
  }

 private:
  std::mutex mutex_;
  std::map<std::uint64_t, int> pipes_;
};

struct Request {
  Generation generation;
  std::shared_ptr<Waker> waker = std::make_shared<Waker>();

  void add_sleeper(int pipe, std::uint64_t ticket) {
    waker->add(pipe, ticket);
    generation.on_ready([waker = waker] { waker->wake(); });
  }
};

nb::list submit_all(Model& model, nb::handle prompt, const nb::dict& keywords) {
  const Ids ids = to_ids("generate", prompt);
  const GenerateOptions options = generate_options(keywords);
  nb::list requests;
  for (Generation& generation : without_gil([&] { return model.submit_all(ids, options); })) {
    requests.append(Request{std::move(generation)});
  }
  return requests;
}

/// In the order of the Python class's fields.
nb::tuple to_tuple(const Completion& completion) {
  std::optional<std::string_view> reason;
  if (completion.finish_reason != FinishReason::none) {
    reason = to_string(completion.finish_reason);
  }
  nb::list top_logprobs;
  for (const std::vector<TokenLogprob>& likeliest : completion.top_logprobs) {
    nb::dict logprobs;
    for (const auto& [token, logprob] : likeliest) {
      logprobs[nb::int_(token)] = logprob;
    }
    top_logprobs.append(logprobs);
  }
  return nb::make_tuple(completion.text, completion.tokens, completion.logprobs, reason,
                        completion.prompt_tokens, completion.cached_tokens,
                        completion.prefill_seconds, completion.decode_seconds, top_logprobs,
                        completion.drafted_tokens, completion.accepted_tokens);
}

nb::object logits(Model& model, nb::handle given, nb::handle on_progress) {
  const Ids ids = to_ids("logits", given);
  const LogitsOptions options{.on_progress = calling(on_progress)};
  return to_numpy(without_gil([&] { return model.logits(ids, options); }));
}

nb::tuple embed(Model& model, const std::vector<std::string_view>& texts,
                const nb::dict& keywords) {
  const EmbedOptions options = embed_options(keywords);
  Embeddings result = without_gil([&] { return model.embed(texts, options); });
  return nb::make_tuple(to_numpy(std::move(result.values)), result.truncated);
}

nb::tuple rerank(Model& model, std::string_view query, const std::vector<std::string_view>& texts,
                 const nb::dict& keywords) {
  const RerankOptions options = rerank_options(keywords);
  Scores result = without_gil([&] { return model.rerank(query, texts, options); });
  return nb::make_tuple(to_numpy(std::move(result.values)), result.truncated);
}

}  // namespace

void bind_model(nb::module_& module) {
  using std::chrono::milliseconds;
  using Released = nb::call_guard<WithoutGil>;
  nb::class_<Request>(module, "Generation")
      .def("read",
           [](Request& self, int timeout) {
             return to_tuple(
                 without_gil([&] { return self.generation.read(milliseconds(timeout)); }));
           })
      .def(
          "wait",
          [](Request& self, int timeout) { return self.generation.wait(milliseconds(timeout)); },
          Released())
      .def("result",
           [](Request& self) {
             return to_tuple(without_gil([&] { return self.generation.result(); }));
           })
      .def(
          "cancel", [](Request& self) { self.generation.cancel(); }, Released())
      .def("add_sleeper", &Request::add_sleeper)
      .def("remove_sleeper",
           [](Request& self, std::uint64_t ticket) { self.waker->remove(ticket); });

  nb::class_<Model>(module, "Model")
      .def_static("load", &load)
      .def_static("inspect", &inspect)
      .def("describe",
           [](const Model& self) { return to_dict(self.info(), self.device().info().name); })
      .def("stats", &read_stats)
      .def("tokenizer", [](const Model& self) { return Tokenizer(self.tokenizer()); })
      .def("warm_up", &Model::warm_up, Released())
      .def("encode_prompt", &with_chat_options<&Model::encode_prompt>)
      .def("encode_chat_json", &with_chat_options<&Model::encode_chat_json>)
      .def("render_chat_json", &with_chat_options<&Model::render_chat_json>)
      .def("submit_all", &submit_all)
      .def("logits", &logits, nb::arg().none(), nb::arg().none())
      .def("embed", &embed)
      .def("rerank", &rerank);
}

}  // namespace treadle::python
