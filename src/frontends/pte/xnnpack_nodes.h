#pragma once

#include "frontends/pte/xnnpack_values.h"

namespace pumice::pte {

std::string name_of(xnnpack::Kind kind);

/// Adds the ATen calls that do the work of `node`.
void add_xnnpack_node(const xnnpack::Node& node, XnnpackValues& values, Builder& builder);

}  // namespace pumice::pte
