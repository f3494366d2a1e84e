# treadle_server: OpenAI's HTTP interface on the public Model. It is a part of the command.
add_library(treadle_server STATIC)
treadle_configure_target(treadle_server)
treadle_add_folders(treadle_server .)
treadle_embed_folder(treadle_server chat_page_files ${CMAKE_CURRENT_SOURCE_DIR}/page)
target_link_libraries(
  treadle_server
  PUBLIC treadle::engine
  PRIVATE Boost::headers fmt::fmt OpenSSL::Crypto Threads::Threads)
if(BUILD_SHARED_LIBS)
  # The engine's shared library has its own copy, which it does not export.
  treadle_add_folders(treadle_server ../text)
  target_link_libraries(treadle_server PRIVATE nlohmann_json::nlohmann_json)
endif()
# Its time goes to system calls, and Boost takes long to optimise further.
target_compile_options(treadle_server PRIVATE $<$<CONFIG:Release>:-O1>)
