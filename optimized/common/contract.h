// Contracts are written as JSON text, so that no kernel's source compiles a JSON library.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

namespace attncheck::optimized {

// Merges JSON objects at every depth. Where two give the same field, the later one wins.
std::string merge_contracts(std::initializer_list<std::string_view> contracts);

}  // namespace attncheck::optimized
