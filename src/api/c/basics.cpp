// Errors, texts and options.
#include <algorithm>
#include <ranges>

#include "api/c/handles.h"
#include "base/cache.h"
#include "base/os/paths.h"
#include "runtime/option_names.h"

namespace pumice::c {
namespace {

// Its message is short enough to need no allocation.
pumice_error no_memory{PUMICE_ERROR_INPUT, "out of memory"};

std::vector<std::string> entries_of(std::string_view list) {
  std::vector<std::string> entries;
  for (const auto part : std::views::split(list, ',')) {
    std::string& entry = entries.emplace_back(part.begin(), part.end());
    entry.erase(entry.find_last_not_of(' ') + 1).erase(0, entry.find_first_not_of(' '));
  }
  return entries;
}

}  // namespace

pumice_error* current_error() noexcept try {
  try {
    throw;
  } catch (const DeviceError& error) {
    return new pumice_error{PUMICE_ERROR_DEVICE, error.what()};
  } catch (const Error& error) {
    return new pumice_error{PUMICE_ERROR_INPUT, error.what()};
  } catch (const Cancelled& error) {
    return new pumice_error{PUMICE_ERROR_CANCELLED, error.what()};
  } catch (const std::bad_alloc&) {
    return &no_memory;
  } catch (const std::exception& error) {
    return new pumice_error{PUMICE_ERROR_INTERNAL, error.what()};
  } catch (...) {
    return new pumice_error{PUMICE_ERROR_INTERNAL, "a callback threw an exception"};
  }
} catch (const std::bad_alloc&) {
  return &no_memory;
}

pumice_error* give_text(char** out, const std::function<std::string()>& make) noexcept {
  try {
    required(out, "text") = nullptr;
    const std::string text = make();
    *out = new char[text.size() + 1];
    std::copy_n(text.c_str(), text.size() + 1, *out);
    return nullptr;
  } catch (...) {
    return current_error();
  }
}

std::function<bool()> as_function(pumice_should_stop should_stop, void* user) {
  if (!should_stop) return {};
  return [=] { return should_stop(user) != 0; };
}

}  // namespace pumice::c

using namespace pumice;
using namespace pumice::c;

const char* pumice_version() { return PUMICE_VERSION; }

pumice_error* pumice_devices_json(char** text) {
  return give_text(text, [] { return devices_json(); });
}

void pumice_text_free(char* text) { delete[] text; }

pumice_error* pumice_set_cache_folder(const char* folder) {
  return guarded([&] { choose_cache_root(utf8_path(folder ? folder : "")); });
}

int32_t pumice_error_code(const pumice_error* error) { return error ? error->code : 0; }

const char* pumice_error_message(const pumice_error* error) {
  return error ? error->message.c_str() : "";
}

void pumice_error_free(pumice_error* error) {
  if (error != &no_memory) delete error;
}

pumice_error* pumice_options_new(pumice_options** options) {
  return give(options, [] { return Options(); });
}

pumice_error* pumice_options_set(pumice_options* options, const char* name, const char* value) {
  return guarded([&] {
    const std::string key = &required(name, "name");
    const std::string text = &required(value, "value");
    const bool is_list = std::ranges::any_of(option_names(), [&](const OptionName& option) {
      return option.name == key && option.is_list;
    });
    Options changed = required(options, "options").options;
    set_option(changed, key, is_list ? entries_of(text) : std::vector{text});
    options->options = std::move(changed);
  });
}

pumice_error* pumice_options_on_note(pumice_options* options,
                                     void (*on_note)(const char* note, void* user), void* user) {
  return guarded([&] {
    Options& own = required(options, "options").options;
    own.on_note = nullptr;
    if (on_note) own.on_note = [=](const std::string& text) { on_note(text.c_str(), user); };
  });
}

pumice_error* pumice_options_should_stop(pumice_options* options, pumice_should_stop should_stop,
                                         void* user) {
  return guarded(
      [&] { required(options, "options").options.should_stop = as_function(should_stop, user); });
}

void pumice_options_free(pumice_options* options) { delete options; }
