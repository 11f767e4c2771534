#include "core/attention/paging.h"

#include "core/error.h"
#include "core/limits.h"

namespace attncheck {
namespace {

void check_length(const Paging& paging, int64_t b) {
  if (paging.form == KeyForm::block_table) {
    const int64_t keys = paging.lengths.integer(b);
    const int64_t width = paging.table.shape[1];
    if (keys < 0) reject("{}[{}] is {}, which is negative", paging.lengths.name, b, keys);
    if (keys > 0 && (keys - 1) / paging.page_size >= width) {
      reject("{}[{}] is {}, but block_table holds {} of {}", paging.lengths.name, b, keys,
             count_of(width, "page"), paging.page_size);
    }
  } else if (paging.form == KeyForm::csr && paging.offsets.integer(b + 1) > paging.offsets.integer(b)) {
    const int64_t last = paging.lengths.integer(b);
    if (last < 1 || last > paging.page_size) {
      reject("kv_last_page_len[{}] is {}, but must be from 1 to the page size, {}", b, last,
             paging.page_size);
    }
  }
  if (paging.keys(b) > limits::kTokens)
    reject("request {} has {} keys; the limit is {}", b, paging.keys(b), limits::kTokens);
}

}  // namespace

KeyForm Paging::form_of(const Arguments& arguments) {
  const std::vector<Names> marks{{"k", "v", "cu_seqlens_k"},
                                 {"block_table", "seq_lens"},
                                 {"kv_indptr", "kv_indices", "kv_last_page_len"}};
  std::optional<KeyForm> found;
  std::string mark;
  for (size_t form = 0; form < marks.size(); ++form) {
    for (const std::string& name : marks[form]) {
      if (!arguments.has(name)) continue;
      if (found && found != static_cast<KeyForm>(form))
        reject("'{}' and '{}' belong to different forms of keys", mark, name);
      found = static_cast<KeyForm>(form);
      mark = name;
    }
  }
  if (!found)
    reject(
        "no keys: give cu_seqlens_k; block_table and seq_lens; or kv_indptr, kv_indices and "
        "kv_last_page_len");
  return *found;
}

Paging Paging::read(const Arguments& arguments, KeyForm form, int64_t batch, int64_t pages,
                    int64_t page_size) {
  expect_size("the page size", page_size, 1, limits::kTokens);
  expect_size("the number of pages or keys", pages, 0, INT32_MAX);
  Paging paging{form, batch, pages, page_size, {}, {}, {}};
  if (form == KeyForm::ragged) {
    paging.offsets = arguments.tensor("cu_seqlens_k", kIndexTypes, {{"B+1", batch + 1}});
  } else if (form == KeyForm::block_table) {
    paging.table = arguments.tensor("block_table", kIndexTypes, {{"B", batch}, {"W"}});
    paging.lengths = arguments.tensor("seq_lens", kIndexTypes, {{"B", batch}});
  } else {
    paging.offsets = arguments.tensor("kv_indptr", kIndexTypes, {{"B+1", batch + 1}});
    paging.table = arguments.tensor("kv_indices", kIndexTypes, {{"n"}});
    paging.lengths = arguments.tensor("kv_last_page_len", kIndexTypes, {{"B", batch}});
  }
  return paging;
}

void Paging::check_values(const std::string& cache_name) const {
  if (form == KeyForm::ragged) expect_offsets(offsets, pages, cache_name);
  if (form == KeyForm::csr) expect_offsets(offsets, table.shape[0], table.name);
  for (int64_t b = 0; b < batch; ++b) {
    check_length(*this, b);
    const int64_t used = form == KeyForm::ragged ? 0 : ceil_div(keys(b), page_size);
    for (int64_t i = 0; i < used; ++i) {
      const int64_t id = page(b, i);
      if (id >= 0 && id < pages) continue;
      const std::string entry =
          form == KeyForm::csr ? fmt::format("[{}]", offsets.integer(b) + i) : fmt::format("[{}][{}]", b, i);
      reject("{}{} is {}, but {} has {}", table.name, entry, id, cache_name, count_of(pages, "page"));
    }
  }
}

int64_t Paging::keys(int64_t request) const {
  if (form == KeyForm::block_table) return lengths.integer(request);
  const int64_t count = offsets.integer(request + 1) - offsets.integer(request);
  if (form == KeyForm::ragged || count == 0) return count;
  return (count - 1) * page_size + lengths.integer(request);
}

int64_t Paging::page(int64_t request, int64_t index) const {
  if (form == KeyForm::block_table) return table.integer(request, index);
  const int64_t entry = offsets.integer(request) + index;
  return form == KeyForm::ragged ? entry : table.integer(entry);
}

}  // namespace attncheck
