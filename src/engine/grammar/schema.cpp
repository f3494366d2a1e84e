#include "engine/grammar/schema.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "core/fail.h"
#include "text/percent.h"

namespace treadle::engine::grammar {
namespace {

/// These say nothing about which values are valid.
bool is_annotation(std::string_view name) {
  for (const std::string_view known :
       {"$comment", "$defs", "$schema", "contentEncoding", "contentMediaType", "contentSchema",
        "default", "definitions", "deprecated", "description", "discriminator", "example",
        "examples", "id", "readOnly", "title", "writeOnly"}) {
    if (name == known) {
      return true;
    }
  }
  return name.starts_with("x-");
}

unsigned types_named(const Json& name) {
  constexpr std::pair<std::string_view, unsigned> kNames[] = {
      {"null", kNull},       {"boolean", kBoolean},
      {"integer", kInteger}, {"number", kInteger | kFraction},
      {"string", kString},   {"array", kArray},
      {"object", kObject}};
  for (const auto& [text, types] : kNames) {
    if (name.as_string() == text) {
      return types;
    }
  }
  name.reject(fmt::format("is {}, which is not a type", name.dump()));
}

double finite_number(const Json& value) {
  if (!std::isfinite(value.as_double())) {
    value.reject("must be finite");
  }
  return value.as_double();
}

/// For a pair of keywords such as minLength and maxLength.
bool read_bound(const Json& keyword, std::string_view suffix, Bounds& bounds) {
  const std::string_view name = keyword.key();
  const bool is_least = name.starts_with("min");
  if ((!is_least && !name.starts_with("max")) || name.substr(3) != suffix) {
    return false;
  }
  const double count = finite_number(keyword);
  if (count < 0 || count != std::floor(count) || (is_least && count >= kUnbounded)) {
    keyword.reject("must be a count");
  }
  (is_least ? bounds.least : bounds.most) =
      static_cast<std::int32_t>(std::min<double>(count, kUnbounded));
  return true;
}

bool read_scalar(const Json& keyword, Schema& schema) {
  const std::string_view name = keyword.key();
  const bool is_upper = name == "maximum" || name == "exclusiveMaximum";
  if (is_upper || name == "minimum" || name == "exclusiveMinimum") {
    finite_number(keyword);
    schema.limits.push_back({keyword, is_upper, name.starts_with("exclusive")});
  } else if (name == "multipleOf") {
    schema.multiple_of = keyword;
  } else if (name == "pattern") {
    schema.pattern = keyword.as_string();
  } else if (name == "format") {
    keyword.as_string();
    schema.format = keyword;
  } else {
    return read_bound(keyword, "Length", schema.length);
  }
  return true;
}

/// Undoes the escapes of a URI's fragment, and then splits and undoes those of a JSON pointer.
std::vector<std::string> steps_of(std::string_view fragment) {
  const std::string pointer = percent_decoded(fragment);
  std::vector<std::string> steps;
  for (std::size_t index = 0; index < pointer.size(); ++index) {
    if (pointer[index] == '/') {
      steps.emplace_back();
    } else if (pointer[index] == '~') {
      steps.back() += pointer[++index] == '1' ? '/' : '~';
    } else {
      steps.back() += pointer[index];
    }
  }
  return steps;
}

}  // namespace

Type type_of(const Json& value) {
  if (value.is_number()) {
    return value.as_double() == std::floor(value.as_double()) ? kInteger : kFraction;
  }
  return value.is_null()     ? kNull
         : value.is_bool()   ? kBoolean
         : value.is_string() ? kString
         : value.is_array()  ? kArray
                             : kObject;
}

void Bounds::narrow(const Bounds& other) {
  least = std::max(least, other.least);
  most = std::min(most, other.most);
}

const Schema& SchemaDocument::read(std::string_view reference) {
  const Schema* schema = resolve(reference, root_);
  // Not by recursion, since references may form a chain of any length.
  while (!unread_.empty()) {
    for (Schema* next : std::exchange(unread_, {})) {
      fill(*next);
    }
  }
  return *schema;
}

Schema& SchemaDocument::add(const Json& source) {
  budget_.spend(200);
  Schema& schema = schemas_.emplace_back();
  schema.number = schemas_.size();
  schema.source = source;
  return schema;
}

const Schema* SchemaDocument::child(const Json& source) {
  return unread_.emplace_back(&add(source));
}

std::vector<const Schema*> SchemaDocument::children(const Json& list) {
  std::vector<const Schema*> schemas;
  for (const Json& element : list.elements()) {
    schemas.push_back(child(element));
  }
  return schemas;
}

Schema::Named SchemaDocument::named_children(const Json& object) {
  Schema::Named schemas;
  for (const Json& member : object.members()) {
    schemas.emplace_back(member.key(), child(member));
  }
  return schemas;
}

const Schema* SchemaDocument::resolve(std::string_view reference, const Json& user) {
  if (const auto known = by_reference_.find(reference); known != by_reference_.end()) {
    return known->second;
  }
  if (reference != "#" && !reference.starts_with("#/")) {
    user.reject("must be # or start with #/: other documents and anchors are not supported");
  }
  Json target = root_;
  for (const std::string& step : steps_of(reference.substr(1))) {
    budget_.spend(target.is_object() ? target.size() : 1);
    std::size_t index = SIZE_MAX;
    std::from_chars(step.data(), step.data() + step.size(), index);
    if (target.is_array() ? index >= target.size()
                          : !target.is_object() || !target.contains(step)) {
      user.reject(fmt::format("refers to {}, which does not exist", reference));
    }
    target = target.is_array() ? target.at(index) : target.at(step);
  }
  return by_reference_[std::string(reference)] = child(target);
}

void SchemaDocument::fill(Schema& schema) {
  if (schema.source.is_bool()) {
    schema.types = schema.source.as_bool() ? unsigned{kAnyType} : 0U;
    return;
  }
  const auto root = by_reference_.find("#");
  const bool is_root = root != by_reference_.end() && root->second == &schema;
  for (const Json& keyword : schema.source.members()) {
    budget_.spend(10);
    if (!is_annotation(keyword.key()) && !(is_root && keyword.key() == "$id") &&
        !read_general(keyword, schema) && !read_scalar(keyword, schema) &&
        !read_container(keyword, schema)) {
      keyword.reject("is a keyword that is not enforced");
    }
  }
}

bool SchemaDocument::read_general(const Json& keyword, Schema& schema) {
  const std::string_view name = keyword.key();
  // A part of its own, so that a schema may have several such keywords.
  const auto add_part = [&]() -> Schema& {
    Schema& part = add(keyword);
    schema.all.push_back(&part);
    return part;
  };
  if (name == "type") {
    unsigned types = keyword.is_array() ? 0 : types_named(keyword);
    for (std::size_t index = 0; keyword.is_array() && index < keyword.size(); ++index) {
      types |= types_named(keyword.at(index));
    }
    schema.types &= types;
  } else if (name == "const") {
    add_part().values = std::vector{keyword};
  } else if (name == "enum") {
    std::vector<Json>& values = add_part().values.emplace();
    for (const Json& value : keyword.elements()) {
      budget_.spend(10);
      values.push_back(value);
    }
  } else if (name == "$ref") {
    schema.all.push_back(resolve(keyword.as_string(), keyword));
  } else if (name == "allOf") {
    for (const Schema* part : children(keyword)) {
      schema.all.push_back(part);
    }
  } else if (name == "anyOf" || name == "oneOf") {
    Schema& part = add_part();
    part.any = children(keyword);
    part.is_one_of = name == "oneOf";
    if (part.any.empty()) {
      keyword.reject("must not be empty");
    }
  } else if (name == "not" && keyword.dump() == "{}") {
    schema.types = 0;
  } else {
    return false;
  }
  return true;
}

bool SchemaDocument::read_container(const Json& keyword, Schema& schema) {
  const std::string_view name = keyword.key();
  if (name == "prefixItems" || (name == "items" && keyword.is_array())) {
    schema.first_items = children(keyword);
  } else if (name == "items") {
    schema.other_items = child(keyword);
  } else if (name == "additionalItems") {
    // Older drafts' name for the items after a list of them. It means nothing without that list.
    if (const auto items = schema.source.find("items"); items && items->is_array()) {
      schema.other_items = child(keyword);
    }
  } else if (name == "uniqueItems") {
    return !keyword.as_bool();
  } else if (name == "properties") {
    schema.properties = named_children(keyword);
  } else if (name == "patternProperties") {
    schema.pattern_properties = named_children(keyword);
  } else if (name == "additionalProperties") {
    schema.other_properties = child(keyword);
  } else if (name == "propertyNames") {
    schema.property_names = child(keyword);
  } else if (name == "required") {
    for (const Json& property : keyword.elements()) {
      schema.required.push_back(property.as_string());
    }
  } else {
    return read_bound(keyword, "Items", schema.item_count) ||
           read_bound(keyword, "Properties", schema.property_count);
  }
  return true;
}

}  // namespace treadle::engine::grammar
