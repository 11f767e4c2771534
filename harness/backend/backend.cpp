#include "harness/backend/backend.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <thread>
#include <utility>

#include "core/error.h"
#include "harness/backend/channel.h"
#include "harness/backend/termination.h"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

constexpr Seconds kStartTime{120};  // a first CUDA context can take a while, and longer under a sanitizer

Deadline after(Seconds time) {
  return std::chrono::steady_clock::now() + std::chrono::duration_cast<Deadline::duration>(time);
}

std::string ending_text(int status) {
  if (WIFSIGNALED(status))
    return fmt::format("died of signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
  return fmt::format("exited with status {}", WEXITSTATUS(status));
}

Verdict crash_verdict(int status) {
  Verdict verdict = Verdict::failure(FailureKind::crash, "the kernel's process " + ending_text(status));
  verdict.invalid_access = WIFSIGNALED(status) && (WTERMSIG(status) == SIGSEGV || WTERMSIG(status) == SIGBUS);
  return verdict;
}

// What comes before a name's options, and the options.
std::pair<std::string, std::string> split_options(const std::string& name) {
  const size_t slash = name.rfind('/');
  const size_t colon = name.find(':', slash == std::string::npos ? 0 : slash);
  return {name.substr(0, colon), colon == std::string::npos ? "" : name.substr(colon + 1)};
}

// The worker's command line.
Names worker_command(const std::string& name, const Emulation& emulation) {
  const auto [base, options] = split_options(name);
  const bool is_library = !backend_file(name).empty() && !base.ends_with(".py");
  const std::string worker = (installation() / "bin" / "attncheck-worker").string();
  if (is_library) return {worker, fs::absolute(base).string(), options, emulation.text};
  if (base.find('.') != std::string::npos) {
    const char* python = std::getenv("ATTNCHECK_PYTHON");
    return {python == nullptr || *python == '\0' ? "python3" : python,
            "-m",
            "attncheck._worker",
            base,
            options,
            emulation.text};
  }
  expect_known("backend", base, kOwnBackends);
  if (emulation && base != "cuda")
    reject("--emulate runs compiled CUDA kernels, and the {} backend has none; of ours, use cuda", base);
  const fs::path library =
      (emulation ? emulation_folder() : installation() / "lib") / fmt::format("libattncheck-{}.so", base);
  if (!fs::exists(library))
    throw MissingDevice(fmt::format("the {0} backend is not built here; build the '{0}' preset", base));
  return {worker, library.string(), options, emulation.text};
}

}  // namespace

// This code is part of a program in bin/, whose name in the link map is empty, or of a library in lib/.
fs::path installation() {
  Dl_info symbol{};
  link_map* object = nullptr;
  dladdr1(&kStartTime, &symbol, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP);
  const bool in_library = object != nullptr && object->l_name[0] != '\0';
  return (in_library ? fs::path(object->l_name) : fs::read_symlink("/proc/self/exe"))
      .parent_path()
      .parent_path();
}

std::string read_contract(const std::string& file_or_name) {
  fs::path file = file_or_name;
  if (file_or_name.find_first_of("./") == std::string::npos && !fs::is_regular_file(file)) {
    const fs::path folder = installation() / "share" / "contracts";
    Names names;
    std::error_code absent;
    for (const auto& entry : fs::directory_iterator(folder, absent)) names.push_back(entry.path().stem());
    std::sort(names.begin(), names.end());
    expect_known("contract", file_or_name, names);
    file = folder / (file_or_name + ".json");
  }
  std::string text = read_text_file(file);
  if (text.empty()) reject("{} is empty; the default contract is {{}}", file_or_name);
  return text;
}

fs::path backend_file(const std::string& name) {
  const std::string base = split_options(name).first;
  return base.ends_with(".so") || base.ends_with(".py") || base.find('/') != std::string::npos ? base : "";
}

bool device_is_required() {
  const char* setting = std::getenv("ATTNCHECK_REQUIRE_DEVICE");
  return setting != nullptr && std::string_view(setting) == "1";
}

Backend::Backend(std::string name, Seconds timeout) : name_(std::move(name)), timeout_(timeout) { open(); }

Backend::Backend(std::string name, Emulation emulation)
    : name_(std::move(name)),
      timeout_(emulation ? kEmulatedTimeout : kDefaultTimeout),
      emulation_(std::move(emulation)) {
  open();
}

void Backend::open() {
  try {
    start();
  } catch (...) {
    stop();
    throw;
  }
}

std::string Backend::best_available(const Emulation& emulation) {
  if (emulation) return "cuda";
  Names reasons;
  for (const std::string& name : kOwnBackends) {
    if (name.starts_with("emu-") && device_is_required()) break;
    try {
      return Backend(name).name();
    } catch (const MissingDevice& missing) {
      reasons.emplace_back(missing.what());
    }
  }
  throw MissingDevice(join(reasons, "; "));
}

void Backend::start() {
  add_worker([&] {
    socket_ = spawn_connected(worker_command(name_, emulation_), worker_);
    return worker_;
  });
  try {
    hello_ = receive_hello(socket_.get(), after(kStartTime));
  } catch (const ChannelClosed&) {
    reject("backend {} {} while it was being opened", name_, ending_text(stop()));
  } catch (const ChannelTimeout&) {
    reject("backend {} did not open within {:g} s", name_, kStartTime.count());
  }
  if (hello_.state == Hello::State::cannot_emulate)
    throw CannotEmulate(fmt::format("backend {}: {}", name_, hello_.message));
  if (emulation_ && hello_.state == Hello::State::not_loaded) {
    reject(
        "backend {}: {}. --emulate has only the common functions of CUDA 13's runtime API, and no other CUDA "
        "library",
        name_, hello_.message);
  }
  // Ours cannot load without the vendor's runtime, which is as good as having no device.
  const bool ours = contains(kOwnBackends, name_.substr(0, name_.find(':')));
  if (hello_.state == Hello::State::no_device || (hello_.state == Hello::State::not_loaded && ours))
    throw MissingDevice(fmt::format("backend {}: {}", name_, hello_.message));
  if (hello_.state != Hello::State::open) reject("backend {}: {}", name_, hello_.message);
  if (emulation_) hello_.message = emulation_.device();
}

// Closing the socket asks the worker to end, which lets tools such as sanitizers write their reports.
int Backend::stop() {
  if (worker_ == 0) return 0;
  socket_ = FileDescriptor();
  int status = 0;
  for (const Deadline patience = after(Seconds(5)); waitpid(worker_, &status, WNOHANG) == 0;) {
    if (std::chrono::steady_clock::now() > patience) kill(worker_, SIGKILL);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  remove_worker(std::exchange(worker_, 0), status);
  return status;
}

std::optional<std::string> Backend::contract(const std::string& op) {
  if (worker_ == 0) start();
  try {
    send_request(socket_.get(), ContractQuestion{op}, after(kStartTime));
    return receive_contract(socket_.get(), after(kStartTime));
  } catch (const std::runtime_error&) {
    reject("backend {} {} when asked for a contract", name_, ending_text(stop()));
  }
}

CallResult Backend::execute(const Call& call) {
  if (std::exchange(has_made_trial_, call.trial.has_value()) && !call.trial) stop();
  if (worker_ == 0) start();
  try {
    const Deadline deadline = after(timeout_);
    send_request(socket_.get(), call, deadline);
    CallResult result = receive_result(socket_.get(), deadline);
    if (std::exchange(result.damaged, false)) stop();
    return result;
  } catch (const ChannelClosed&) {
    return {crash_verdict(stop()), {}};
  } catch (const ChannelTimeout&) {
    kill(worker_, SIGKILL);
    stop();
    return {Verdict::failure(FailureKind::hang,
                             fmt::format("the kernel did not finish within {:g} s", timeout_.count())),
            {}};
  }
}

}  // namespace attncheck
