// A model's tokens, arranged so that one walk finds all that a grammar allows.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "treadle/tokenizer.h"

namespace treadle::engine::grammar {

/// Token t is allowed if bit t % 16 of word t / 16 is set.
using Mask = std::vector<std::uint16_t>;
inline constexpr int kMaskWordBits = 16;

inline bool is_allowed(const Mask& mask, std::int32_t token) {
  return ((mask[token / kMaskWordBits] >> (token % kMaskWordBits)) & 1) != 0;
}

inline void set_allowed(Mask& mask, std::int32_t token, bool allows = true) {
  const unsigned bit = 1U << (token % kMaskWordBits);
  std::uint16_t& word = mask[token / kMaskWordBits];
  word = static_cast<std::uint16_t>(allows ? word | bit : word & ~bit);
}

/// The most characters in a token that counts as plain.
inline constexpr std::int32_t kPlainTokenLength = 16;

struct Vocabulary {
  /// A trie is a list of these in preorder. Tokens of the same bytes are siblings.
  struct TrieNode {
    std::int32_t token = -1;
    std::int32_t subtree_end = 0;
    std::int32_t depth = 0;
    std::uint8_t byte = 0;
  };

  /// `size` is the length of a row of logits.
  Vocabulary(const Tokenizer& tokenizer, std::int64_t size);

  /// Empty for special and unused ids.
  std::vector<std::string> bytes;
  std::size_t longest = 0;
  /// Short tokens of whole, plain characters. Inside a string they are allowed without a walk.
  /// Mask n has those of at most n characters.
  std::vector<Mask> plain;
  std::vector<TrieNode> plain_trie;
  std::vector<TrieNode> other_trie;
};

}  // namespace treadle::engine::grammar
