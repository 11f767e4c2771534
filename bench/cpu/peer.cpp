#include "bench/cpu/peer.h"

#include <sys/wait.h>

#include "core/error.h"
#include "harness/backend/channel.h"

namespace attncheck::bench {

Peer::Peer(const std::string& python, int threads, bool cpu_clock) {
  socket_ = spawn_connected({python, ATTNCHECK_PEERS, std::to_string(threads), cpu_clock ? "cpu" : "wall"},
                            process_);
  try {
    description_ = receive_message(socket_.get()).op;
  } catch (const ChannelClosed&) {
    reject("{} could not run the peers; they need torch and safetensors", python);
  }
}

Peer::~Peer() {
  socket_ = FileDescriptor();
  waitpid(process_, nullptr, 0);
}

void Peer::load(const Case& c) const { send_message(socket_.get(), c); }

Peer::Result Peer::run(const std::string& route) const {
  send_message(socket_.get(), {.op = "run", .notes = {{"route", route}}});
  const Case reply = receive_message(socket_.get());
  return {reply.inputs, std::stod(reply.notes.at("seconds"))};
}

}  // namespace attncheck::bench
