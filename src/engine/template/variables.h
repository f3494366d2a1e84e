// Messages and settings as a template sees them, after transformers' preparation.
#pragma once

#include <string_view>

#include "engine/template/value.h"
#include "text/json.h"

namespace treadle::engine::jinja {

/// With `from_message`, strings are marked as not the template's own.
Value to_value(const Json& json, bool from_message);

/// Leaves out the keys that are null, and gives reasoning under each name that templates read.
Values prepare_messages(const Json& messages);

/// Finds where in a prompt the last message's text ends, by rendering it with a mark at its end.
class Continuation {
 public:
  /// Adds the mark.
  explicit Continuation(Values& messages);
  /// What comes before the mark.
  Text cut(const Text& prompt) const;

 private:
  Value with_mark(const Value& text);

  Text final_text_;
};

}  // namespace treadle::engine::jinja
