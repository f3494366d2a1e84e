#include "backends/cuda/nvrtc.h"

#include <dlfcn.h>
#include <glob.h>
#include <sys/stat.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "backends/cuda/constants.h"
#include "backends/cuda/gpu_info.h"
#include "backends/cuda/library_copy.h"
#include "core/fail.h"

namespace treadle::backend::cuda {
namespace {

constexpr int kOldestMajor = 12;
constexpr int kNewestMajor = 13;
constexpr int kFirstVersionWithOwnCache = 12090;
/// Kernels for clusters, which start with sm_90, use the instruction st.async.
constexpr int kFirstVersionForClusters = 12010;
/// Earlier ones serialise the wgmma instructions of the widest matrix product.
constexpr int kFirstVersionAtFullSpeed = 12090;
constexpr int kCompilationError = 6;

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::string parent_of(const std::string& path) {
  const std::size_t slash = path.rfind('/');
  return slash == std::string::npos ? "" : path.substr(0, slash);
}

/// The file of the program or library that holds `address`.
std::string file_of(const void* address) {
  Dl_info info{};
  return dladdr(address, &info) != 0 && info.dli_fname != nullptr ? info.dli_fname : "";
}

/// Adds the files that match `pattern` under `folder`, whose own name is taken literally.
void add_matches(std::vector<std::string>& paths, const std::string& folder,
                 const std::string& pattern) {
  if (!folder.starts_with('/')) {
    return;  // Code is never loaded from wherever the process happens to run.
  }
  std::string escaped;
  for (const char character : folder) {
    if (std::string_view("\\*?[").find(character) != std::string_view::npos) {
      escaped += '\\';
    }
    escaped += character;
  }
  glob_t matches{};
  if (glob(fmt::format("{}/{}", escaped, pattern).c_str(), 0, nullptr, &matches) == 0) {
    paths.insert(paths.end(), matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
  }
  globfree(&matches);
}

/// Where Python packages may be installed: the active environment, then each PATH entry's prefix.
std::vector<std::string> python_prefixes() {
  std::vector<std::string> prefixes{environment("VIRTUAL_ENV"), environment("CONDA_PREFIX")};
  const std::string path = environment("PATH");
  for (std::size_t start = 0; start < path.size();) {
    const std::size_t end = std::min(path.find(':', start), path.size());
    prefixes.push_back(parent_of(path.substr(start, end - start)));
    start = end + 1;
  }
  prefixes.push_back(environment("HOME") + "/.local");
  return prefixes;
}

std::vector<std::string> installed(const std::string& name) {
  std::vector<std::string> paths{name};  // For the loader to find.
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    add_matches(paths, environment(variable), "lib*/" + name);
  }
  add_matches(paths, "/usr/local", "cuda*/lib*/" + name);
  add_matches(paths, "/opt", "cuda*/lib*/" + name);

  // If pip installed this library, the wheel is beside its package.
  const std::string in_wheel = "nvidia/cu*/lib/" + name;
  std::string folder = parent_of(file_of(&kOldestMajor));
  for (int level = 0; level < 2; ++level) {
    folder = parent_of(folder);
    if (folder.ends_with("-packages")) {
      add_matches(paths, folder, in_wheel);
    }
  }
  for (const std::string& prefix : python_prefixes()) {
    add_matches(paths, prefix, "lib/python3*/*-packages/" + in_wheel);
  }
  return paths;
}

bool is_folder(const std::string& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode);
}

/// What to try with dlopen. `chosen` is TREADLE_NVRTC: a file, a folder or empty.
std::vector<std::string> candidates(const std::string& chosen, int major) {
  const std::string name = fmt::format("libnvrtc.so.{}", major);
  if (chosen.empty()) {
    return installed(name);
  }
  return {is_folder(chosen) ? fmt::format("{}/{}", chosen, name) : chosen};
}

/// A library that is open only to be asked its version.
struct Candidate {
  std::string path;
  std::unique_ptr<void, int (*)(void*)> library;
};

/// Equal versions keep the order in which they were found, and what has no version comes last.
auto newest_first(const std::vector<std::string>& paths) {
  std::multimap<std::pair<int, int>, Candidate, std::greater<>> by_version;
  for (const std::string& path : paths) {
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    std::pair version{0, 0};
    if (void* symbol = library != nullptr ? dlsym(library, "nvrtcVersion") : nullptr) {
      reinterpret_cast<int (*)(int*, int*)>(symbol)(&version.first, &version.second);
    }
    by_version.emplace(version, Candidate{path, {library, dlclose}});
  }
  return by_version;
}

template <typename Call>
void bind(void* library, const std::string& path, Call& call) {
  call.address = reinterpret_cast<decltype(call.address)>(dlsym(library, call.symbol));
  if (call.address == nullptr) {
    fail(ErrorCode::device_failure, "{} has no {}", path, call.symbol);
  }
}

template <typename Call, typename... Arguments>
void call_nvrtc(const Call& call, Arguments... arguments) {
  if (const int result = call.unchecked(arguments...); result != 0) {
    fail(ErrorCode::device_failure, "CUDA: {} failed with error {}", call.symbol, result);
  }
}

std::vector<const char*> pointers_to(const std::vector<std::string>& strings) {
  std::vector<const char*> pointers;
  pointers.reserve(strings.size());
  for (const std::string& text : strings) {
    pointers.push_back(text.c_str());
  }
  return pointers;
}

}  // namespace

Nvrtc Nvrtc::find(int driver_version, int arch) {
  const int major = std::min(driver_version / 1000, kNewestMajor);
  const std::string chosen = environment("TREADLE_NVRTC");
  std::string reasons;
  const int last_tried = chosen.empty() || is_folder(chosen) ? kOldestMajor : major;
  for (int tried = major; tried >= last_tried; --tried) {
    for (const auto& [version, candidate] : newest_first(candidates(chosen, tried))) {
      try {
        return {candidate.path, driver_version, arch};
      } catch (const Error& error) {
        reasons += fmt::format("{}{}", reasons.empty() ? "" : "; ", error.what());
      }
    }
  }
  fail(ErrorCode::device_failure,
       "CUDA: {} no usable NVRTC, the kernel compiler ({}). Install it with `pip install {}` or "
       "with the CUDA {} toolkit, or set TREADLE_NVRTC to the path of libnvrtc.so.{}",
       chosen.empty() ? "there is" : "TREADLE_NVRTC names", reasons,
       major == 12 ? "nvidia-cuda-nvrtc-cu12" : "'nvidia-cuda-nvrtc==13.*'", major, major);
}

Nvrtc::Nvrtc(const std::string& path, int driver_version, int arch)
    : driver_version_(driver_version), arch_(arch) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    fail(ErrorCode::device_failure, "{}", dlerror());
  }
  bind(library, path, get_version_);
  int major = 0;
  int minor = 0;
  call_nvrtc(get_version_, &major, &minor);
  version_ = 1000 * major + 10 * minor;
  if (major < kOldestMajor) {
    fail(ErrorCode::device_failure, "{} is version {}.{}, which is too old", path, major, minor);
  }
  const GpuInfo gpu{.arch = arch};
  if (gpu.has_clusters() && version_ < kFirstVersionForClusters) {
    fail(ErrorCode::device_failure, "{} is version {}.{}, and sm_{} needs {} or later", path, major,
         minor, arch, cuda_version_text(kFirstVersionForClusters));
  }
  description_ = "NVRTC " + cuda_version_text(version_);
  if (gpu.has_wgmma() && version_ < kFirstVersionAtFullSpeed) {
    description_ += fmt::format(" (large matrix products are slower than with {} or later)",
                                cuda_version_text(kFirstVersionAtFullSpeed));
  }
  if (major > driver_version / 1000) {
    fail(ErrorCode::device_failure, "{} is version {}.{}, too new for a driver of CUDA {}", path,
         major, minor, cuda_version_text(driver_version));
  }
  const auto bind_all = [&](auto&... calls) { (bind(library, path, calls), ...); };
  bind_all(arch_count_, archs_, create_, destroy_, compile_, log_size_, log_, image_size_, image_);

  // NVRTC opens its other half by bare name, which fails outside the loader's path.
  file_ = file_of(reinterpret_cast<const void*>(get_version_.address));
  dlopen(fmt::format("{}/libnvrtc-builtins.so.{}.{}", parent_of(file_), major, minor).c_str(),
         RTLD_NOW | RTLD_LOCAL);

  const std::string target = target_for(arch);
  if (target.empty()) {
    fail(ErrorCode::device_failure, "{} is version {}.{}, which does not know sm_{}", path, major,
         minor, arch);
  }
  options_ = {"--gpu-architecture=" + target, "--std=c++20", "--device-as-default-execution-space",
              "--ptxas-options=-v"};
  if (version_ >= kFirstVersionWithOwnCache) {
    options_.emplace_back("--no-cache");
  }
  // NVRTC does not tell its patch level, so its size stands in for that.
  struct stat status{};
  stat(file_.c_str(), &status);
  fingerprint_ = fmt::format("nvrtc {} {}", version_, status.st_size);
  for (const std::string& option : options_) {
    fingerprint_ += ' ' + option;
  }
}

std::optional<Nvrtc> Nvrtc::copy(int index) const {
  const std::string path = path_of_library_copy(file_, index);
  if (path.empty()) {
    return std::nullopt;
  }
  try {
    Nvrtc other(path, driver_version_, arch_);
    if (other.fingerprint_ != fingerprint_) {
      return std::nullopt;  // The file has been replaced since it was opened.
    }
    // An instance changes the process's settings and then puts them back, which two must not do at
    // once: the stack's limit in every compilation, and signal handlers in its first.
    other.options_.emplace_back("--modify-stack-limit=false");
    static std::mutex first_compilations;
    const std::lock_guard lock(first_compilations);
    const EmbeddedFile nothing{"nothing.cu", ""};
    compile({&nothing, 1});
    other.compile({&nothing, 1});
    return other;
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::string Nvrtc::target_for(int arch) const {
  int count = 0;
  call_nvrtc(arch_count_, &count);
  std::vector<int> known(count);
  call_nvrtc(archs_, known.data());
  // A GPU also runs the code of an earlier minor version of its architecture.
  int best = 0;
  for (const int candidate : known) {
    if (candidate / 10 == arch / 10 && candidate <= arch) {
      best = std::max(best, candidate);
    }
  }
  if (best == 0) {
    return "";
  }
  return fmt::format("sm_{}{}", best, arch == 90 || arch == 100 ? "a" : "");
}

Binary Nvrtc::compile(std::span<const EmbeddedFile> files) const {
  std::vector<std::string> names;
  std::vector<std::string> texts;
  std::vector<std::string> options = options_;
  for (const EmbeddedFile& file : files) {
    if (file.name == "config.h" &&
        file.text.find(Constants::kInvariantMember) != std::string_view::npos) {
      options.emplace_back("--fmad=false");
    }
    names.emplace_back(file.name);
    texts.emplace_back(file.text);
  }
  const std::vector<const char*> name_list = pointers_to(names);
  const std::vector<const char*> text_list = pointers_to(texts);
  void* program = nullptr;
  call_nvrtc(create_, &program, text_list[0], name_list[0], static_cast<int>(files.size()) - 1,
             text_list.data() + 1, name_list.data() + 1);
  const std::unique_ptr<void*, decltype(destroy_.address)> owner(&program, destroy_.address);
  const auto start = std::chrono::steady_clock::now();
  const int result =
      compile_.unchecked(program, static_cast<int>(options.size()), pointers_to(options).data());

  Binary binary;
  binary.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  std::size_t size = 0;
  call_nvrtc(log_size_, program, &size);
  binary.log.resize(size);
  call_nvrtc(log_, program, binary.log.data());
  binary.log.resize(std::min(size, binary.log.find('\0')));
  if (result != 0) {
    fail(result == kCompilationError ? ErrorCode::invalid_argument : ErrorCode::device_failure,
         "CUDA: NVRTC {} could not compile {} (error {}):\n{}", cuda_version_text(version_),
         names[0], result, binary.log);
  }
  call_nvrtc(image_size_, program, &size);
  binary.image.resize(size);
  call_nvrtc(image_, program, binary.image.data());
  return binary;
}

}  // namespace treadle::backend::cuda
