#include "runtime/call.h"

#include "core/fail.h"
#include "runtime/access.h"
#include "runtime/plan_cache.h"
#include "runtime/stream_state.h"

namespace treadle::runtime {

struct Call::Entry {
  const char* name = nullptr;
  const Tensor* tensor = nullptr;
  Footprint footprint;  ///< Has no shape if the tensor is empty or not given.
  bool written = false;
  std::uint32_t in_place_slots = 0;
};

struct Call::Storage {
  std::vector<Entry> entries;
  std::vector<backend::Operand> operands;
  std::vector<std::int64_t> key;
  std::vector<std::uint8_t> alignments;

  static Storage& cleared() {
    thread_local Storage storage;
    storage.entries.clear();
    storage.operands.clear();
    storage.key.clear();
    storage.alignments.clear();
    return storage;
  }
};

namespace {

/// Strides that cannot matter, those of axes of size 1, are 0 here.
Dims effective_strides(const Tensor& tensor) {
  Dims strides = tensor.strides();
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    strides[axis] = tensor.shape()[axis] > 1 ? strides[axis] : 0;
  }
  return strides;
}

std::string describe(const Tensor& tensor) {
  return tensor ? to_string(tensor) + " with strides " + to_string(effective_strides(tensor))
                : "not given";
}

bool is_same_view(const Tensor& first, const Tensor& second) {
  return first.data() == second.data() && first.dtype() == second.dtype() &&
         first.shape() == second.shape() && effective_strides(first) == effective_strides(second);
}

Footprint footprint_of(const Tensor& tensor, const std::byte* address) {
  const std::int64_t element_bytes = size_of(tensor.dtype());
  Footprint footprint{reinterpret_cast<std::uintptr_t>(address),
                      reinterpret_cast<std::uintptr_t>(address) + element_bytes - 1, element_bytes,
                      &tensor.shape(), &tensor.strides()};
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape()[axis] == 0) {
      return {};
    }
    const std::int64_t reach = (tensor.shape()[axis] - 1) * tensor.strides()[axis] * element_bytes;
    (reach < 0 ? footprint.first_byte : footprint.last_byte) += reach;
  }
  return footprint;
}

int alignment_of(const void* address) {
  return 1 << std::countr_zero(reinterpret_cast<std::uintptr_t>(address) | 16U);
}

}  // namespace

int alignment_of(const Tensor& tensor) {
  return alignment_of(tensor.data());
}

Call::Call(const char* operation) : operation_(operation), storage_(Storage::cleared()) {
  option(static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(operation)));
}

void Call::input(const char* name, const Tensor& tensor, Presence presence) {
  add(name, tensor, presence);
}

void Call::output(const char* name, const Tensor& tensor, Presence presence,
                  std::initializer_list<int> in_place_slots) {
  add(name, tensor, presence);
  Entry& entry = storage_.entries.back();
  entry.written = true;
  for (const int slot : in_place_slots) {
    entry.in_place_slots |= 1U << slot;
  }
}

void Call::option(std::int64_t value) {
  storage_.key.push_back(value);
}

void Call::batch_invariant(bool is_wanted) {
  batch_invariant_ = is_wanted;
  option(is_wanted);
}

void Call::add(const char* name, const Tensor& tensor, Presence presence) {
  const backend::Operand operand = Access::operand(tensor);
  storage_.operands.push_back(operand);
  storage_.alignments.push_back(static_cast<std::uint8_t>(alignment_of(operand.address())));
  if (!operand) {
    if (presence == Presence::required) {
      fail_invalid("{}: {} must be given", operation_, name);
    }
    storage_.entries.push_back({name, &tensor});
    option(-1);
    return;
  }
  storage_.entries.push_back({name, &tensor, footprint_of(tensor, operand.address())});
  option(static_cast<int>(tensor.dtype()) * (kMaxRank + 1) + tensor.rank());
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    option(tensor.shape()[axis]);
    option(tensor.shape()[axis] > 1 ? tensor.strides()[axis] : 0);
  }
}

void Call::run(Stream& stream, const Preparer& prepare) {
  check_stream(stream);
  const PlanKey key{&Access::state(stream).device(), &backend::ForcedConfig::current(),
                    storage_.key, storage_.alignments};
  std::shared_ptr<const PlanState> cached = find_cached_plan(key);
  if (!cached) {
    cached = plan(prepare);
    cache_plan(cached);
  }
  check_overlaps();
  Access::state(stream).submit(cached->kernel, {storage_.operands, {}});
}

std::shared_ptr<const PlanState> Call::plan(const Preparer& prepare) {
  auto state = std::make_shared<PlanState>();
  state->device = &common_device();
  if (batch_invariant_ && !state->device->keeps_batch_invariance()) {
    fail_unsupported("{}: batch_invariant cannot be kept on {}", operation_,
                     state->device->info().name);
  }
  state->forced = &backend::ForcedConfig::current();
  state->key = storage_.key;
  state->alignments = storage_.alignments;
  for (const Entry& entry : storage_.entries) {
    const Tensor& tensor = *entry.tensor;
    if (entry.written && entry.footprint.shape != nullptr &&
        may_overlap_itself(tensor.shape(), tensor.strides())) {
      fail_invalid("{}: each element of {} needs memory of its own, got {}", operation_, entry.name,
                   describe(tensor));
    }
    state->tensor_descriptions.push_back(describe(tensor));
  }
  state->kernel = prepare(*state->device);
  return state;
}

void Call::run(const PlanState& plan, Stream& stream, const Buffer& workspace) {
  check_stream(stream);
  check_fits(plan);
  check_overlaps();
  backend::Arguments arguments{storage_.operands, {}};
  if (workspace && plan.kernel && plan.kernel->workspace_bytes() > 0) {
    check_workspace(workspace, plan.kernel->workspace_bytes());
    arguments.workspace = {Access::memory(workspace), 0};
  }
  Access::state(stream).submit(plan.kernel, arguments);
}

backend::Device& Call::common_device() const {
  const auto given = [](const backend::Operand& operand) { return static_cast<bool>(operand); };
  const auto first = std::find_if(storage_.operands.begin(), storage_.operands.end(), given);
  for (std::size_t slot = 0; slot < storage_.operands.size(); ++slot) {
    const backend::Operand& operand = storage_.operands[slot];
    if (operand && &operand.memory->device != &first->memory->device) {
      const Entry& one = storage_.entries[first - storage_.operands.begin()];
      const Entry& other = storage_.entries[slot];
      fail_invalid("{}: expected tensors on one device, but {} is {} and {} is {}", operation_,
                   one.name, to_string(*one.tensor), other.name, to_string(*other.tensor));
    }
  }
  return first->memory->device;
}

void Call::check_stream(const Stream& stream) const {
  Access::state(stream).check_process();
  const backend::Device& device = common_device();
  if (&device != &Access::state(stream).device()) {
    fail_invalid("{}: the tensors are on {}, but the stream is on {}", operation_,
                 device.info().name, stream.device().info().name);
  }
}

void Call::check_overlaps() const {
  for (const Entry& written : storage_.entries) {
    if (!written.written || written.footprint.shape == nullptr) {
      continue;
    }
    for (std::size_t slot = 0; slot < storage_.entries.size(); ++slot) {
      const Entry& other = storage_.entries[slot];
      if (&other == &written || other.footprint.shape == nullptr) {
        continue;
      }
      const bool may_be_in_place = slot < 32 && ((written.in_place_slots >> slot) & 1U) != 0;
      if (may_be_in_place && is_same_view(*written.tensor, *other.tensor)) {
        continue;
      }
      if (overlaps(written.footprint, other.footprint)) {
        fail_invalid("{}: {} ({}) is written, and must not overlap {} ({})", operation_,
                     written.name, describe(*written.tensor), other.name, describe(*other.tensor));
      }
    }
  }
}

void Call::check_fits(const PlanState& plan) const {
  if (storage_.key != plan.key || &common_device() != plan.device) {
    if (storage_.entries.size() != plan.tensor_descriptions.size()) {
      fail_invalid("{}: the plan was made for {} tensors, got {}", operation_,
                   plan.tensor_descriptions.size(), storage_.entries.size());
    }
    for (std::size_t slot = 0; slot < storage_.entries.size(); ++slot) {
      const Entry& entry = storage_.entries[slot];
      if (describe(*entry.tensor) != plan.tensor_descriptions[slot]) {
        fail_invalid("{}: in the plan, {} is {}, but in this call it is {}", operation_, entry.name,
                     plan.tensor_descriptions[slot], describe(*entry.tensor));
      }
    }
    fail_invalid("{}: the options differ from those that the plan was made with", operation_);
  }
  for (std::size_t slot = 0; slot < storage_.entries.size(); ++slot) {
    if (storage_.alignments[slot] < plan.alignments[slot]) {
      fail_invalid("{}: in the plan, {} is aligned to {} bytes, but in this call only to {}",
                   operation_, storage_.entries[slot].name, plan.alignments[slot],
                   storage_.alignments[slot]);
    }
  }
}

void Call::check_workspace(const Buffer& workspace, std::int64_t bytes) const {
  const auto address = reinterpret_cast<std::uintptr_t>(workspace.data());
  const backend::Device& device = common_device();
  if (&Access::memory(workspace)->device != &device || workspace.bytes() < bytes ||
      address % backend::kAllocationAlignment != 0) {
    fail_invalid(
        "{}: expected a workspace of {} bytes on {}, aligned to {}, got {} bytes on {} at {}",
        operation_, bytes, device.info().name, backend::kAllocationAlignment, workspace.bytes(),
        workspace.device().info().name, workspace.data());
  }
  const Dims shape{bytes};
  const Dims strides{1};
  const Footprint used{address, address + bytes - 1, 1, &shape, &strides};
  for (const Entry& entry : storage_.entries) {
    if (entry.footprint.shape != nullptr && overlaps(used, entry.footprint)) {
      fail_invalid("{}: the workspace must not overlap {}", operation_, entry.name);
    }
  }
}

}  // namespace treadle::runtime
