// A folder of FlashInfer's API dumps: takes the calls in order, and joins each run() to its wrapper's plan.
#pragma once

#include "harness/import/case_folder.h"
#include "harness/import/source_folder.h"

namespace attncheck::importing {

// False if the folder holds no dump.
bool import_flashinfer_dumps(const SourceFolder& source, CaseFolder& cases);

}  // namespace attncheck::importing
