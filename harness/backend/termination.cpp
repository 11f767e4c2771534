#include "harness/backend/termination.h"

#include <semaphore.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "core/partial_file.h"

namespace attncheck {
namespace {

const std::map<int, const char*> kEndingSignals{{SIGTERM, "SIGTERM"}, {SIGINT, "SIGINT"}, {SIGHUP, "SIGHUP"}};

// All that the handler touches.
std::atomic<int> received_signal = 0;
std::atomic<pid_t> watched_process = 0;
sem_t wake_watcher;

struct Watch {
  std::mutex starting;  // or stopping the watcher, which never takes this
  std::thread watcher;
  std::mutex mutex;  // for the two sets
  std::set<const OnTermination::LastWords*> last_words;
  std::set<pid_t> workers;
};

// Never destroyed, since Python may exit while a daemon thread is in a check.
Watch& watch() {
  static auto* const state = new Watch;
  return *state;
}

void on_ending_signal(int number) {
  if (getpid() != watched_process) {  // a child that a kernel forked has no watcher
    std::signal(number, SIG_DFL);
    std::raise(number);
  } else if (int none = 0; received_signal.compare_exchange_strong(none, number)) {
    std::signal(SIGPIPE, SIG_IGN);  // the same signal may have ended the reader of our output
    sem_post(&wake_watcher);
  }
}

void swap_handlers(void (*from)(int), void (*to)(int)) {
  for (const auto& signal : kEndingSignals) {
    struct sigaction action{};
    if (sigaction(signal.first, nullptr, &action) != 0 || action.sa_handler != from) continue;
    action = {};
    action.sa_handler = to;
    action.sa_flags = SA_RESTART;
    sigaction(signal.first, &action, nullptr);
  }
}

// A worker that is stuck in a driver may not die soon.
void reap_workers() {
  const auto patience = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  for (const pid_t worker : watch().workers) {
    while (waitpid(worker, nullptr, WNOHANG) == 0 && std::chrono::steady_clock::now() < patience)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void watch_for_signal() {
  while (sem_wait(&wake_watcher) != 0) {
  }
  const int number = received_signal;
  if (number == 0) return;
  watch().mutex.lock();  // for good
  for (const pid_t worker : watch().workers) kill(worker, SIGKILL);
  for (const OnTermination::LastWords* last_words : watch().last_words) {
    try {
      if (*last_words) (*last_words)(kEndingSignals.at(number));
    } catch (const std::exception& error) {
      dprintf(STDERR_FILENO, "attncheck: %s\n", error.what());
    }
  }
  remove_partial_files();
  reap_workers();
  std::signal(number, SIG_DFL);
  std::raise(number);
  _exit(128 + number);  // the first process of a container cannot die of its own signal
}

}  // namespace

OnTermination::OnTermination(LastWords last_words) : last_words_(std::move(last_words)) {
  const std::scoped_lock lock(watch().starting, watch().mutex);
  if (watch().last_words.empty()) {
    watched_process = getpid();
    sem_init(&wake_watcher, 0, 0);
    watch().watcher = std::thread(watch_for_signal);
    swap_handlers(SIG_DFL, on_ending_signal);
  }
  watch().last_words.insert(&last_words_);
}

OnTermination::~OnTermination() {
  if (getpid() != watched_process) return;
  const std::lock_guard starting(watch().starting);
  if (is_terminating()) wait_for_termination();
  {
    const std::lock_guard lock(watch().mutex);
    watch().last_words.erase(&last_words_);
    if (!watch().last_words.empty()) return;
  }
  swap_handlers(on_ending_signal, SIG_DFL);
  sem_post(&wake_watcher);
  watch().watcher.join();
}

bool is_terminating() { return received_signal != 0; }

void wait_for_termination() {
  while (true) pause();
}

void add_worker(const std::function<pid_t()>& spawn) {
  const std::lock_guard lock(watch().mutex);
  watch().workers.insert(spawn());
}

void remove_worker(pid_t worker, int status) {
  {
    const std::lock_guard lock(watch().mutex);
    watch().workers.erase(worker);
  }
  // A signal for the whole job may reach the worker first, and is then no crash of the kernel.
  if (WIFSIGNALED(status) && kEndingSignals.contains(WTERMSIG(status)))
    std::this_thread::sleep_for(std::chrono::milliseconds(500));
  if (is_terminating()) wait_for_termination();
}

}  // namespace attncheck
