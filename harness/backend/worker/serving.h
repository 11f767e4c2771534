// A worker's side of its talk with the harness, whether its kernels are in a library or in Python.
#pragma once

#include "harness/backend/messages.h"
#include "harness/types/call.h"

namespace attncheck {

// Leaves no core files, and ends the process soon after the harness has gone.
void become_worker();

// Says hello, and then answers requests until the harness closes the socket.
void serve(const Hello& hello, const ContractOf& contract_of, const KernelFn& kernel);

// Tells the harness why there is nothing to serve.
void refuse(Hello::State state, const std::string& reason);

}  // namespace attncheck
