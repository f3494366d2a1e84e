# treadle::engine: checkpoints, tokenizers, chat templates and models, on the public kernel API.
add_library(treadle_engine)
add_library(treadle::engine ALIAS treadle_engine)
treadle_configure_library(treadle_engine engine)
treadle_add_folders(treadle_engine . ../c_api/engine ../text)
target_link_libraries(
  treadle_engine
  PUBLIC treadle::kernels
  PRIVATE CURL::libcurl fmt::fmt $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> OpenSSL::Crypto
          PkgConfig::PCRE2 PkgConfig::UTF8PROC Threads::Threads)
