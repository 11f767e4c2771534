// A data set of flashinfer-bench: each workload of an attention definition becomes a case without outputs.
#pragma once

#include "harness/import/case_folder.h"
#include "harness/import/source_folder.h"

namespace attncheck::importing {

// False if the folder has no definitions/ or no workloads/. A definition's Python source is never run: its
// op_type, its name and the names of its inputs say what it computes.
bool import_bench_workloads(const SourceFolder& source, CaseFolder& cases);

}  // namespace attncheck::importing
