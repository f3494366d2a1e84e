#include "engine/grammar/vocabulary.h"

#include <algorithm>

#include "engine/grammar/grammar.h"
#include "text/token_bytes.h"

namespace treadle::engine::grammar {
namespace {

/// In characters; or more than kPlainTokenLength, if the token is not plain.
std::int64_t plain_length(std::string_view bytes) {
  const auto starts_character = [](unsigned char byte) { return (byte & 0xC0) != 0x80; };
  return valid_utf8_size(bytes) == bytes.size() &&
                 std::ranges::all_of(bytes, [](unsigned char byte) { return is_plain(byte); })
             ? std::ranges::count_if(bytes, starts_character)
             : kPlainTokenLength + 1;
}

std::vector<Vocabulary::TrieNode> make_trie(std::vector<std::int32_t> tokens,
                                            const std::vector<std::string>& bytes) {
  std::sort(tokens.begin(), tokens.end(),
            [&](std::int32_t left, std::int32_t right) { return bytes[left] < bytes[right]; });
  std::vector<Vocabulary::TrieNode> trie;
  std::vector<std::size_t> path;
  const auto close_down_to = [&](std::size_t depth) {
    for (; path.size() > depth; path.pop_back()) {
      trie[path.back()].subtree_end = static_cast<std::int32_t>(trie.size());
    }
  };
  for (const std::int32_t token : tokens) {
    const std::string_view text = bytes[token];
    std::size_t shared = 0;
    while (shared < path.size() && shared + 1 < text.size() &&
           trie[path[shared]].byte == static_cast<std::uint8_t>(text[shared])) {
      ++shared;
    }
    close_down_to(shared);
    for (const char byte : text.substr(shared)) {
      trie.push_back({.depth = static_cast<std::int32_t>(path.size()),
                      .byte = static_cast<std::uint8_t>(byte)});
      path.push_back(trie.size() - 1);
    }
    trie.back().token = token;
  }
  close_down_to(0);
  return trie;
}

}  // namespace

Vocabulary::Vocabulary(const Tokenizer& tokenizer, std::int64_t size)
    : bytes(size), plain(kPlainTokenLength + 1, Mask((size + kMaskWordBits - 1) / kMaskWordBits)) {
  const TokenBytes spellings(tokenizer);
  std::vector<std::int32_t> plain_tokens;
  std::vector<std::int32_t> other_tokens;
  for (std::int32_t token = 0; token < size; ++token) {
    bytes[token] = tokenizer.is_special(token) ? "" : spellings.of(token);
    if (!bytes[token].empty()) {
      longest = std::max(longest, bytes[token].size());
      const std::int64_t length = plain_length(bytes[token]);
      for (std::int64_t most = length; most <= kPlainTokenLength; ++most) {
        set_allowed(plain[most], token);
      }
      (length <= kPlainTokenLength ? plain_tokens : other_tokens).push_back(token);
    }
  }
  plain_trie = make_trie(std::move(plain_tokens), bytes);
  other_trie = make_trie(std::move(other_tokens), bytes);
}

}  // namespace treadle::engine::grammar
