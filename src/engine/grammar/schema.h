// Reads a JSON Schema: checks each keyword, follows references, and refuses what is not enforced.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/grammar/dfa.h"
#include "text/json.h"

namespace treadle::engine::grammar {

/// Bits of a set of types. A number is an integer or a fraction.
enum Type : unsigned {
  kNull = 1,
  kBoolean = 2,
  kInteger = 4,
  kFraction = 8,
  kString = 16,
  kArray = 32,
  kObject = 64,
  kAnyType = 127
};
Type type_of(const Json& value);

struct Bounds {
  void narrow(const Bounds& other);
  bool is_free() const { return least == 0 && most == kUnbounded; }

  std::int32_t least = 0;
  std::int32_t most = kUnbounded;
};

struct NumberLimit {
  Json value;
  bool is_upper = false;
  bool is_exclusive = false;
};

/// A value must obey the fields for its type, all of `all`, and one of `any` if that has some.
struct Schema {
  using Named = std::vector<std::pair<std::string_view, const Schema*>>;

  /// The order in which schemas were found, which is also that of their properties.
  std::size_t number = 0;
  Json source;
  unsigned types = kAnyType;
  /// Of enum or const.
  std::optional<std::vector<Json>> values;
  std::vector<const Schema*> all;
  /// A schema that has these has nothing else. With `is_one_of`, only one of them may hold.
  std::vector<const Schema*> any;
  bool is_one_of = false;

  std::vector<NumberLimit> limits;
  std::optional<Json> multiple_of;

  Bounds length;
  std::optional<std::string_view> pattern;
  std::optional<Json> format;

  Bounds item_count;
  std::vector<const Schema*> first_items;
  const Schema* other_items = nullptr;

  Bounds property_count;
  Named properties;
  Named pattern_properties;
  const Schema* other_properties = nullptr;
  const Schema* property_names = nullptr;
  std::vector<std::string_view> required;
};

/// Reads only what can be reached from where it is asked to start.
class SchemaDocument {
 public:
  SchemaDocument(Json root, Budget& budget) : root_(std::move(root)), budget_(budget) {}

  /// `reference` is as in $ref: "#" is the root.
  const Schema& read(std::string_view reference);

 private:
  Schema& add(const Json& source);
  const Schema* child(const Json& source);
  std::vector<const Schema*> children(const Json& list);
  Schema::Named named_children(const Json& object);
  const Schema* resolve(std::string_view reference, const Json& user);
  void fill(Schema& schema);
  bool read_general(const Json& keyword, Schema& schema);
  bool read_container(const Json& keyword, Schema& schema);

  Json root_;
  Budget& budget_;
  std::deque<Schema> schemas_;
  std::vector<Schema*> unread_;
  std::map<std::string, const Schema*, std::less<>> by_reference_;
};

}  // namespace treadle::engine::grammar
