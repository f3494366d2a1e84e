// A rule is made for each set of schemas that one value must obey together. References and allOf
// add to the set, and anyOf splits it into a set for each branch. Sets that come again share their
// rule, which is how recursion ends.
#include "engine/grammar/json_grammar.h"

#include <algorithm>
#include <set>

#include "core/fail.h"
#include "engine/grammar/scalars.h"

namespace treadle::engine::grammar {
namespace {

constexpr std::int32_t kMaxIndent = 40;

/// Equal values give equal text, whatever the order of keys and the spelling of numbers.
std::string canonical(const Json& value) {
  if (value.is_number()) {
    const bool is_small_whole = type_of(value) == kInteger && std::abs(value.as_double()) < 1e15;
    return is_small_whole ? std::to_string(value.as_int()) : value.dump();
  }
  if (!value.is_array() && !value.is_object()) {
    return value.dump();
  }
  std::set<std::string> parts;
  for (const Json& part : value.is_array() ? value.elements() : value.members()) {
    parts.insert(
        (value.is_array() ? std::to_string(parts.size()) : JsonWriter().string(part.key()).text()) +
        ":" + canonical(part));
  }
  std::string text = value.is_array() ? "[" : "{";
  for (const std::string& part : parts) {
    text += part + ",";
  }
  return text + ")";
}

unsigned types_of(const Schemas& schemas) {
  unsigned types = kAnyType;
  for (const Schema* schema : schemas) {
    types &= schema->types;
  }
  return types;
}

bool describes_containers(const Schema& schema) {
  return !schema.item_count.is_free() || !schema.first_items.empty() ||
         schema.other_items != nullptr || !schema.property_count.is_free() ||
         !schema.properties.empty() || !schema.pattern_properties.empty() ||
         schema.other_properties != nullptr || schema.property_names != nullptr ||
         !schema.required.empty();
}

class JsonCompiler {
 public:
  JsonCompiler(const Notation& notation, GrammarBuilder& builder)
      : notation_(notation), build_(builder), budget_(builder.budget), scalars_(builder.budget) {
    const Rule indent = build_.choice({build_.literal(" "), build_.literal("\t")});
    const Rule space = build_.choice({kDone, build_.literal(" ")});
    gap_ = build_.choice({space, build_.literal("\n", build_.repeat(indent, 0, kMaxIndent))});
    comma_ = build_.literal(",", gap_);
    colon_ = build_.literal(":", space);
    quote_ = notation.quote ? *notation.quote : build_.literal("\"");
  }

  Rule compile(const Schema& root) {
    const Rule start = value({&root}, notation_.is_bare);
    while (!pending_.empty()) {
      const auto [key, rule] = *pending_.back();
      pending_.pop_back();
      define(rule, key.first, key.second);
    }
    return start;
  }

 private:
  using Rules = std::map<std::pair<Schemas, bool>, Rule>;

  /// With all that they imply, in the order in which they were found, and without nulls.
  Schemas expanded(Schemas pending) {
    std::map<std::size_t, const Schema*> found;
    while (!pending.empty()) {
      budget_.spend(8);
      const Schema* schema = pending.back();
      pending.pop_back();
      if (schema != nullptr && found.emplace(schema->number, schema).second) {
        pending.insert(pending.end(), schema->all.begin(), schema->all.end());
      }
    }
    for (const auto& [number, schema] : found) {
      pending.push_back(schema);
    }
    return pending;
  }

  Rule value(Schemas schemas, bool is_bare = false) {
    return rule_for(expanded(std::move(schemas)), is_bare);
  }

  /// The rule is defined later, so that no chain of references can exhaust the stack.
  Rule rule_for(Schemas schemas, bool is_bare) {
    const auto [place, is_new] = rules_.try_emplace({std::move(schemas), is_bare});
    if (is_new) {
      place->second = build_.declare();
      pending_.push_back(place);
    }
    return place->second;
  }

  void define(Rule rule, const Schemas& schemas, bool is_bare) {
    const auto add = [&](Rule alternative) { build_.add_alternative(rule, alternative); };
    const auto split = std::find_if(schemas.begin(), schemas.end(),
                                    [](const Schema* schema) { return !schema->any.empty(); });
    if (split != schemas.end()) {
      check_exclusive(**split, schemas);
      for (const Schema* branch : (*split)->any) {
        add(branch_of(schemas, *split, branch, is_bare));
      }
      return;
    }
    if (const auto values = listed_values(schemas)) {
      return add(constants(*values, is_bare));
    }
    const unsigned types = types_of(schemas);
    if ((types & kNull) != 0) {
      add(build_.literal("null"));
    }
    if ((types & kBoolean) != 0) {
      add(build_.choice({build_.literal("true"), build_.literal("false")}));
    }
    if ((types & kInteger) != 0) {
      add(number(schemas, (types & kFraction) != 0));
    }
    if ((types & kString) != 0) {
      add(string(schemas, is_bare));
    }
    if ((types & kArray) != 0) {
      add(array(schemas));
    }
    if ((types & kObject) != 0) {
      add(object(schemas));
    }
  }

  /// The rest is expanded already. To expand it again would bring the split back.
  Rule branch_of(Schemas schemas, const Schema* split, const Schema* branch, bool is_bare) {
    budget_.spend(8 * schemas.size());
    std::erase(schemas, split);
    for (const Schema* part : expanded({branch})) {
      schemas.push_back(part);
    }
    std::sort(schemas.begin(), schemas.end(),
              [](const Schema* left, const Schema* right) { return left->number < right->number; });
    schemas.erase(std::unique(schemas.begin(), schemas.end()), schemas.end());
    return rule_for(std::move(schemas), is_bare);
  }

  // oneOf is anyOf, if no value can obey two of its branches.

  void check_exclusive(const Schema& split, const Schemas& context) {
    for (std::size_t first = 0; split.is_one_of && first < split.any.size(); ++first) {
      for (std::size_t second = 0; second < first; ++second) {
        Schemas pair = context;
        pair.insert(pair.end(), {split.any[first], split.any[second]});
        if (!contradict(expanded(pair), true)) {
          split.source.reject(
              "is enforced only if its branches differ in type, in their constants, or in those of "
              "a required property; use anyOf");
        }
      }
    }
  }

  /// False if it cannot tell.
  bool contradict(const Schemas& schemas, bool looks_inside) {
    if (const auto values = listed_values(schemas)) {
      return values->empty();
    }
    if (types_of(schemas) == kObject && looks_inside) {
      for (const Schema* schema : schemas) {
        for (const std::string_view name : schema->required) {
          if (contradict(expanded(schemas_of_property(schemas, name)), false)) {
            return true;
          }
        }
      }
    }
    return types_of(schemas) == 0;
  }

  // Constants.

  /// Those that all the schemas allow, if any of them has a list.
  std::optional<std::vector<Json>> listed_values(const Schemas& schemas) {
    std::optional<std::vector<Json>> values;
    for (const Schema* schema : schemas) {
      if (schema->values && !values) {
        values = schema->values;
      } else if (schema->values) {
        std::set<std::string> others;
        for (const Json& other : *schema->values) {
          budget_.spend(20 + others.insert(canonical(other)).first->size());
        }
        std::erase_if(*values, [&](const Json& each) {
          const std::string text = canonical(each);
          budget_.spend(20 + text.size());
          return !others.contains(text);
        });
      }
    }
    if (values) {
      std::erase_if(*values, [&](const Json& each) { return !obeys(each, schemas); });
    }
    return values;
  }

  bool obeys(const Json& constant, const Schemas& schemas) {
    budget_.spend(4 * schemas.size());
    const Type type = type_of(constant);
    if ((type & types_of(schemas)) == 0) {
      return false;
    }
    for (const Schema* schema : schemas) {
      if ((type & (kArray | kObject)) != 0 && describes_containers(*schema)) {
        constant.reject(
            "is an array or object beside keywords for its parts; that is not enforced");
      }
    }
    return (type & (kString | kInteger | kFraction)) == 0 || scalars_.allow(schemas, constant);
  }

  Rule constants(const std::vector<Json>& values, bool is_bare) {
    const Rule rule = build_.declare();
    std::vector<std::string> texts;
    for (const Json& each : values) {
      if (each.is_string()) {
        texts.emplace_back(each.as_string());
      } else {
        build_.add_alternative(rule, constant(each));
      }
    }
    if (!texts.empty()) {
      build_.add_alternative(rule, quoted(one_of(texts, budget_), is_bare));
    }
    return rule;
  }

  Rule constant(const Json& given) {
    if (given.is_string()) {
      return constants({given}, false);
    }
    if (!given.is_array() && !given.is_object()) {
      return build_.literal(canonical(given));
    }
    Rule parts = kDone;
    for (const Json& part : given.is_array() ? given.elements() : given.members()) {
      parts = build_.sequence({parts, parts == kDone ? kDone : comma_,
                               given.is_array() ? kDone : key(part.key()), constant(part)});
    }
    return given.is_array() ? enclosed("[", parts, "]") : enclosed("{", parts, "}");
  }

  // Numbers and strings.

  Rule number(const Schemas& schemas, bool allows_fractions) {
    std::string keywords = allows_fractions ? "number" : "integer";
    for (const Schema* schema : schemas) {
      for (const NumberLimit& limit : schema->limits) {
        keywords.append(" ").append(limit.value.key()).append(limit.value.dump());
      }
      keywords.append(schema->multiple_of ? " %" + schema->multiple_of->dump() : "");
    }
    const auto [place, is_new] = numbers_.try_emplace(keywords);
    if (is_new) {
      place->second = build_.text(scalars_.numbers(schemas, allows_fractions), Spelling::raw);
    }
    return place->second;
  }

  Rule string(const Schemas& schemas, bool is_bare) {
    const Bounds length = joint(schemas, &Schema::length);
    if (is_bare || notation_.quote) {
      return quoted(scalars_.strings(schemas), is_bare, length.most);
    }
    if (const std::optional<Dfa> texts = scalars_.patterned(schemas)) {
      return quoted(*texts, false, length.most);
    }
    return build_.sequence({quote_, build_.any_string(length.least, length.most), quote_});
  }

  Rule quoted(const Dfa& texts, bool is_bare, std::int32_t most = kUnbounded) {
    if (!is_bare && !notation_.quote) {
      return build_.sequence({quote_, build_.text(texts, Spelling::escaped, most), quote_});
    }
    const Dfa undelimited = both(texts, text_without({&notation_.delimiter, 1}, budget_), budget_);
    const Rule inside = build_.text(undelimited, Spelling::raw, most);
    return is_bare ? inside : build_.sequence({quote_, inside, quote_});
  }

  // Arrays and objects.

  /// `inside` must not match the empty text, unless it is kDone.
  Rule enclosed(std::string_view open, Rule inside, std::string_view close) {
    const Rule end = build_.sequence({gap_, build_.literal(close)});
    return build_.literal(open, inside == kDone ? end : build_.sequence({gap_, inside, end}));
  }

  /// From `least` to `most` of `element`, each after a comma, of which `done` have come already.
  Rule further(Rule element, Bounds count, std::int32_t done) {
    return build_.repeat(build_.sequence({comma_, element}), std::max(count.least - done, 0),
                         count.most == kUnbounded ? kUnbounded : count.most - done);
  }

  Rule array(const Schemas& schemas) {
    const Bounds count = joint(schemas, &Schema::item_count);
    std::size_t distinct = 1;
    for (const Schema* schema : schemas) {
      distinct = std::max(distinct, schema->first_items.size());
    }
    const auto item = [&](std::size_t index) {
      Schemas own;
      for (const Schema* schema : schemas) {
        own.push_back(index < schema->first_items.size() ? schema->first_items[index]
                                                         : schema->other_items);
      }
      return value(own);
    };
    const std::int32_t listed = std::min(static_cast<std::int32_t>(distinct), count.most);
    Rule items = further(item(distinct), count, listed);
    for (std::int32_t index = listed - 1; index > 0; --index) {
      items = build_.sequence({comma_, item(index), items});
      items = index >= count.least ? build_.choice({kDone, items}) : items;
    }
    const Rule rule = build_.declare();
    if (listed > 0) {
      build_.add_alternative(rule, enclosed("[", build_.sequence({item(0), items}), "]"));
    }
    if (count.least == 0) {
      build_.add_alternative(rule, enclosed("[", kDone, "]"));
    }
    return rule;
  }

  Rule key(std::string_view name) {
    return build_.literal(notation_.quote ? std::string(name) : JsonWriter().string(name).text(),
                          colon_);
  }

  Rule key(const Dfa& names) {
    if (!notation_.quote) {
      return build_.sequence({quoted(names, false), colon_});
    }
    const Dfa words = both(names, scalars_.regex(R"([\w.-]+)", Match::whole), budget_);
    return build_.sequence({build_.text(words, Spelling::raw), colon_});
  }

  Schemas schemas_of_property(const Schemas& schemas, std::string_view name) {
    Schemas own;
    for (const Schema* schema : schemas) {
      budget_.spend(1 + schema->properties.size());
      const std::size_t before = own.size();
      for (const auto& [known, property] : schema->properties) {
        if (known == name) {
          own.push_back(property);
        }
      }
      for (const auto& [pattern, property] : schema->pattern_properties) {
        budget_.spend(name.size());
        if (scalars_.regex(pattern, Match::anywhere).matches(name)) {
          own.push_back(property);
        }
      }
      if (own.size() == before) {
        own.push_back(schema->other_properties);
      }
    }
    return own;
  }

  Dfa allowed_names(const Schemas& schemas) {
    Schemas own;
    for (const Schema* schema : schemas) {
      own.push_back(schema->property_names);
    }
    own = expanded(own);
    for (const Schema* schema : own) {
      if (!schema->any.empty()) {
        schema->source.reject("is not enforced inside propertyNames");
      }
    }
    const auto values = listed_values(own);
    if (!values && (types_of(own) & kString) != 0) {
      return with_length(scalars_.strings(own), 0, joint(own, &Schema::length).most, budget_);
    }
    std::vector<std::string> names;
    for (const Json& name : values.value_or(std::vector<Json>())) {
      if (name.is_string()) {
        names.emplace_back(name.as_string());
      }
    }
    return one_of(names, budget_);
  }

  /// A property with one of `names`, which no schema lists. Its name matches one pattern at most.
  Rule other_property(const Schemas& schemas, const Dfa& names) {
    const Rule rule = build_.declare();
    const auto add = [&](const Schema* owner, const Schema* matched, Dfa own_names) {
      Schemas own{matched};
      for (const Schema* schema : schemas) {
        own.push_back(schema == owner ? nullptr : schema->other_properties);
        for (const auto& [pattern, property] : schema->pattern_properties) {
          const Dfa& matches = scalars_.regex(pattern, Match::anywhere);
          own_names = (property == matched ? both : without)(own_names, matches, budget_);
        }
      }
      build_.add_alternative(rule, build_.sequence({key(own_names), value(own)}));
    };
    add(nullptr, nullptr, names);
    for (const Schema* schema : schemas) {
      for (const auto& [pattern, property] : schema->pattern_properties) {
        add(schema, property, names);
      }
    }
    return rule;
  }

  struct Listing {
    std::vector<std::string> names;
    std::set<std::string_view> required;
    /// Where properties are listed, others are written only if a schema describes them.
    bool has_others = false;
  };

  Listing listing_of(const Schemas& schemas) {
    Listing listing;
    std::set<std::string_view> seen;
    const auto list = [&](std::string_view name) {
      budget_.spend(20 + name.size());
      if (seen.insert(name).second) {
        listing.names.emplace_back(name);
      }
    };
    bool describes_others = false;
    for (const Schema* schema : schemas) {
      for (const auto& [name, property] : schema->properties) {
        list(name);
      }
      describes_others |=
          !schema->pattern_properties.empty() ||
          (schema->other_properties != nullptr && schema->other_properties->types != 0);
    }
    listing.has_others = describes_others || seen.empty();
    for (const Schema* schema : schemas) {
      for (const std::string_view name : schema->required) {
        list(name);
        listing.required.insert(name);
      }
    }
    return listing;
  }

  /// How many unlisted properties may come. Their names may repeat, so only the first counts.
  static Bounds count_of_others(const Schemas& schemas, const Listing& listing) {
    const Bounds count = joint(schemas, &Schema::property_count);
    const auto listed = static_cast<std::int32_t>(listing.names.size());
    if (count.least > std::max<std::int64_t>(std::ssize(listing.required), 1)) {
      fail_invalid("minProperties is enforced only up to 1, or the number that are required");
    }
    if (count.most < listed) {
      fail_invalid("maxProperties is enforced only from the number of listed properties up");
    }
    return {0, !listing.has_others        ? 0
               : count.most == kUnbounded ? kUnbounded
                                          : count.most - listed};
  }

  Rule object(const Schemas& schemas) {
    const Listing listing = listing_of(schemas);
    const Bounds others = count_of_others(schemas, listing);
    const Dfa names = allowed_names(schemas);
    // The properties from some place on: if they are the object's first, and if they follow one.
    Rule first = build_.declare();
    Rule later = kDone;
    if (others.most > 0) {
      const Rule other =
          other_property(schemas, without(names, one_of(listing.names, budget_), budget_));
      first = build_.sequence({other, further(other, others, 1)});
      later = further(other, others, 0);
    }
    for (auto name = listing.names.rbegin(); name != listing.names.rend(); ++name) {
      const Rule from_here =
          names.matches(*name)
              ? build_.sequence({key(*name), value(schemas_of_property(schemas, *name)), later})
              : build_.declare();
      const Rule after_comma = build_.sequence({comma_, from_here});
      const bool is_required = listing.required.contains(*name);
      first = is_required ? from_here : build_.choice({from_here, first});
      later = is_required ? after_comma : build_.choice({after_comma, later});
    }
    const Rule filled = enclosed("{", first, "}");
    const bool may_be_empty =
        listing.required.empty() && joint(schemas, &Schema::property_count).least == 0;
    return may_be_empty ? build_.choice({filled, enclosed("{", kDone, "}")}) : filled;
  }

  const Notation& notation_;
  GrammarBuilder& build_;
  Budget& budget_;
  Scalars scalars_;
  Rule gap_, comma_, colon_, quote_;
  Rules rules_;
  std::vector<Rules::iterator> pending_;
  std::map<std::string, Rule> numbers_;
};

}  // namespace

Rule add_json(const Json& schema, std::string_view reference, const Notation& notation,
              GrammarBuilder& builder) {
  SchemaDocument document(schema, builder.budget);
  return JsonCompiler(notation, builder).compile(document.read(reference));
}

}  // namespace treadle::engine::grammar
