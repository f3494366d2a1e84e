// Fetches files for the Python tests: hub_probe MODEL [--cancel-after=BYTES] FILE...
//
// A FILE that starts with "?" is optional, and one with "??" an alternative. Prints one JSON
// object: "paths", "progress" (the last report of each download), and "error" if there was one.
#include <cstdio>
#include <map>
#include <vector>

#include "engine/hub/model_source.h"
#include "treadle/error.h"

int main(int argc, char** argv) {
  using namespace treadle::engine;
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  std::uint64_t cancel_after = UINT64_MAX;
  std::map<std::string, DownloadProgress> reports;
  const auto on_progress = [&](const DownloadProgress& progress) {
    if (progress.total_bytes > 0) {
      reports[std::string(progress.file)] = progress;
    }
    return progress.done_bytes < cancel_after;
  };

  treadle::JsonWriter reply;
  reply.begin_object().key("paths").begin_array();
  try {
    HubSettings settings = HubSettings::from_environment();
    settings.first_pause = std::chrono::milliseconds(1);
    ModelSource source(arguments.at(0), {}, on_progress, settings);
    for (std::size_t index = 1; index < arguments.size(); ++index) {
      const std::string& argument = arguments[index];
      if (argument.starts_with("--cancel-after=")) {
        cancel_after = std::stoull(argument.substr(argument.find('=') + 1));
      } else if (!argument.starts_with('?')) {
        reply.string(source.require(argument));
      } else if (const auto path = argument.starts_with("??")
                                       ? source.find_alternative(argument.substr(2))
                                       : source.find(argument.substr(1))) {
        reply.string(*path);
      } else {
        reply.null();
      }
    }
    source.finish();
    reply.end_array();
  } catch (const treadle::Error& error) {
    reply.end_array().key("error").string(error.what());
  }
  reply.key("progress").begin_object();
  for (const auto& [file, progress] : reports) {
    reply.key(file).begin_array().integer(progress.done_bytes).integer(progress.total_bytes);
    reply.end_array();
  }
  std::puts(reply.end_object().end_object().text().c_str());
}
