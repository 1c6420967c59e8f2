#pragma once

#include "compiler/schedule/schedule.h"

namespace pumice {

/// Moves small uploads to Arena::Inputs and small downloads to Arena::Results. A copy of any size
/// takes a card 6 to 10 µs, since another of its engines has to start and end.
void place_crossings(const Schedule& schedule, const DeviceProfile& profile,
                     const std::set<BufferId>& resident, CommandList& plan);

}  // namespace pumice
