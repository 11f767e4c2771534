#include "harness/backend/emulation_messages.h"

#include <fmt/core.h>

#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <span>

#include "core/json.h"

namespace attncheck {
namespace {

// Long lists travel as tensors of bytes, among the message's inputs.
template <class List>
void add_list(uint64_t kernel, const char* name, const List& list, Case& message) {
  const auto bytes = std::as_bytes(std::span(list));
  const Tensor tensor = Tensor::zeros(DType::u8, {std::ssize(bytes)});
  std::ranges::copy(bytes, tensor.data);
  message.inputs[fmt::format("{}_{}", name, kernel)] = tensor;
}

template <class List>
void read_list(uint64_t kernel, const char* name, const Case& message, List& list) {
  const Tensor& tensor = message.inputs.at(fmt::format("{}_{}", name, kernel));
  list.resize(tensor.numel() / sizeof list[0]);
  std::copy_n(tensor.data, tensor.numel(), std::as_writable_bytes(std::span(list)).begin());
}

Json spot_json(const CodeSpot& spot) { return Json::array({spot.kernel, spot.place, spot.statement}); }
CodeSpot spot_from(const Json& json) { return {json.at(0), json.at(1), json.at(2)}; }

Json add_kernel(const KernelCoverage& kernel, Case& message) {
  static std::set<uint64_t> sent;  // a worker has one thread, and one harness
  const KernelListing& listing = *kernel.listing;
  add_list(listing.id, "reached", kernel.reached, message);
  if (!sent.insert(listing.id).second) return {{"id", listing.id}};
  add_list(listing.id, "places", listing.places, message);
  add_list(listing.id, "statements", listing.statements, message);
  add_list(listing.id, "text", listing.text, message);
  return {{"id", listing.id},
          {"name", listing.name},
          {"files", listing.files},
          {"full_name", listing.full_name},
          {"module_kernels", listing.module.kernels},
          {"module_lines", listing.module.lines}};
}

KernelCoverage kernel_in(const Json& json, const Case& message) {
  static std::mutex mutex;
  static std::map<uint64_t, std::shared_ptr<const KernelListing>> received;
  const std::lock_guard lock(mutex);
  const uint64_t id = json.at("id");
  if (!received.contains(id)) {
    KernelListing listing{id, json.at("name"), json.at("files")};
    listing.full_name = json.at("full_name");
    listing.module = {json.at("module_kernels"), json.at("module_lines")};
    read_list(id, "places", message, listing.places);
    read_list(id, "statements", message, listing.statements);
    read_list(id, "text", message, listing.text);
    received[id] = std::make_shared<const KernelListing>(std::move(listing));
  }
  KernelCoverage kernel{received.at(id)};
  read_list(id, "reached", message, kernel.reached);
  return kernel;
}

}  // namespace

std::string trial_text(const Trial& trial) {
  Json json = {{"steps", trial.steps}, {"edits", Json::array()}};
  for (const CodeEdit& edit : trial.edits)
    json["edits"].push_back(Json::array({edit.kernel, edit.statement, edit.text}));
  return to_text(json);
}

Trial trial_from(const std::string& text) {
  const Json json = Json::parse(text);
  Trial trial{.steps = json.at("steps")};
  for (const Json& edit : json.at("edits")) trial.edits.push_back({edit.at(0), edit.at(1), edit.at(2)});
  return trial;
}

void add_work(const EmulatedWork& work, Case& message) {
  if (work.counts.empty() && work.coverage.empty()) return;
  Json json = {{"counts", Json::object()},
               {"races", Json::array()},
               {"kernels", Json::array()},
               {"fault", spot_json(work.fault)},
               {"events", Json::array()}};
  for (const auto& [kernel, c] : work.counts)
    json["counts"][kernel] = {c.launches, c.steps, c.mmas, c.bytes_read, c.bytes_written, c.bank_conflicts};
  for (const Race& race : work.races) {
    json["races"].push_back(Json::array({race.first_chain, race.second_chain, race.message,
                                         spot_json(race.spots[0]), spot_json(race.spots[1])}));
  }
  for (const KernelCoverage& kernel : work.coverage) json["kernels"].push_back(add_kernel(kernel, message));
  for (const TracedEvent& event : work.events)
    json["events"].push_back(Json::array({spot_json(event.spot), event.what}));
  message.notes["work"] = to_text(json);
}

EmulatedWork work_in(const Case& message) {
  if (!message.notes.contains("work")) return {};
  const Json json = Json::parse(message.notes.at("work"));
  EmulatedWork work{.fault = spot_from(json.at("fault"))};
  for (const auto& [kernel, c] : json.at("counts").items())
    work.counts[kernel] = {c.at(0), c.at(1), c.at(2), c.at(3), c.at(4), c.at(5)};
  for (const Json& race : json.at("races"))
    work.races.push_back(
        {race.at(0), race.at(1), race.at(2), {spot_from(race.at(3)), spot_from(race.at(4))}});
  for (const Json& kernel : json.at("kernels")) work.coverage.push_back(kernel_in(kernel, message));
  for (const Json& event : json.at("events")) work.events.push_back({spot_from(event.at(0)), event.at(1)});
  return work;
}

}  // namespace attncheck
