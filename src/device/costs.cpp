// Times are in microseconds. benchmarks/fit_costs.py fits those of tiles to a device.
#include "device/costs.h"

namespace pumice {

const Costs& default_costs() {
  static const Costs costs{
      // Products on the matrix units, through shared memory.
      {"matmul.cooperative.load",
       0.0082},  // for each 32 threads that a core runs, as are the next four
      {"matmul.cooperative.gather",
       0.0073},  // more, for a load with index arithmetic or a bounds test
      {"matmul.cooperative.shared_read", 0.00074},
      {"matmul.cooperative.multiply", 0.0009},
      {"matmul.cooperative.accumulator", 0.0032},
      {"matmul.cooperative.barrier",
       0.0076},  // for each workgroup, however many run beside it, as are the next five
      {"matmul.cooperative.round", 0.88},  // of fetches from memory
      {"matmul.cooperative.load_latency", 0.015},
      {"matmul.cooperative.gather_latency", 0.079},
      {"matmul.cooperative.multiply_latency", 0.023},
      {"matmul.cooperative.epilogue_latency", 0.071},
      {"matmul.cooperative.code",
       0.0036},  // once, for fetching each instruction of the unrolled loop

      // The same, with no matrix units.
      {"matmul.scalar.load", 0.004},
      {"matmul.scalar.gather", 0.0048},
      {"matmul.scalar.shared_read", 0.0014},
      {"matmul.scalar.multiply", 0.002},
      {"matmul.scalar.accumulator", 0.02},
      {"matmul.scalar.barrier", 0.28},
      {"matmul.scalar.round", 0.08},
      {"matmul.scalar.load_latency", 0.008},
      {"matmul.scalar.gather_latency", 0.058},
      {"matmul.scalar.multiply_latency", 0.003},
      {"matmul.scalar.epilogue_latency", 0.024},
      {"matmul.scalar.code", 0.07},

      // Products whose operands go straight into the matrix units' registers.
      {"matmul.fragments.load_a", 0.0046},  // for each unit and step, as are the next four
      {"matmul.fragments.gather", 0.0017},
      {"matmul.fragments.load_b", 0.001},
      {"matmul.fragments.decode", 0.02},
      {"matmul.fragments.multiply", 0.00016},
      {"matmul.fragments.staged_byte", 1.6e-05},  // of sums that pass through shared memory
      {"matmul.fragments.result", 5.4e-05},
      {"matmul.fragments.result_epilogue", 6.5e-06},  // for each result and scalar of the epilogue
      {"matmul.fragments.arrival", 4.2e-06},          // of an element of B at a core
      {"matmul.fragments.a_arrival_factor", 6.4},
      {"matmul.fragments.multiply_latency", 0.00024},
      {"matmul.fragments.load_latency", 0.025},
      {"matmul.fragments.gather_latency", 0.016},
      {"matmul.fragments.decode_latency", 0.1},
      {"matmul.fragments.start", 0.25},
      {"matmul.fragments.round", 0.52},
      {"matmul.fragments.overlapped_round", 0.31},
      {"matmul.fragments.unit_start", 0.0019},
      {"matmul.fragments.item_latency", 0.01},  // for each vector that a thread stores
      {"matmul.fragments.item_depth_latency", 0.0067},
      {"matmul.fragments.item_epilogue_latency", 0.024},
      {"matmul.fragments.spill_factor", 0.36},
      {"matmul.fragments.crowding_factor", 0.26},
      {"matmul.fragments.lopsided_factor", 0.085},
      {"matmul.fragments.code", 0.0012},
      {"matmul.fragments.epilogue_code", 0.0097},
      {"matmul.fragments.overlap_registers", 7.6},  // for each load that is in flight during a step
      {"matmul.fragments.address_registers", 0.89},
      {"matmul.fragments.item_registers", 0.6},

      // What differs where the units share A.
      {"matmul.sharing.read", 0.00032},  // for each unit and step, as is the next
      {"matmul.sharing.multiply", 0.00036},
      {"matmul.sharing.load_a", 0.007},  // for each unit and round, as is the next
      {"matmul.sharing.gather", 0.0065},
      {"matmul.sharing.arrival", 1.8e-05},
      {"matmul.sharing.start", 0.11},
      {"matmul.sharing.round", 0.5},
      {"matmul.sharing.single_round", 0.15},  // with one copy of A, and so two barriers
      {"matmul.sharing.multiply_latency", 0.0019},
      {"matmul.sharing.lone_factor", 0.26},  // with no other workgroup to fill its barriers

      // Attention through shared memory, in cycles.
      {"attention.staged.element", 0.1},            // of the keys and values
      {"attention.staged.cooperative_row", 0.004},  // more, for each query
      {"attention.staged.scalar_row",
       0.024},  // the same with no matrix units, if no read is shared
      {"attention.staged.scalar_multiply", 0.01},  // the least that sharing reads brings that to
      {"attention.staged.step_latency", 1000},

      // Attention in the matrix units' registers.
      {"attention.fragments.width",
       0.05},  // for each unit and step, and 128 elements of a key and its value
      {"attention.fragments.rows", 0.07},  // and for each 16 queries
      {"attention.fragments.staged_byte", 1.2e-5},
      {"attention.fragments.start", 1},
      {"attention.fragments.step_latency", 0.4},
      {"attention.fragments.work_latency", 0.3},
      {"attention.fragments.depth_unit", 0.02},
      {"attention.fragments.uneven_factor", 1.15},

      // The same, with keys and values staged for all the units.
      {"attention.long.multiply",
       0.041},  // for each unit, 16 queries, 32 keys and 128 elements of those
      {"attention.long.read", 0.016},    // the same, however many queries
      {"attention.long.score", 0.009},   // the same, however many elements
      {"attention.long.staged", 0.064},  // for each workgroup, 32 keys and 128 elements
      {"attention.long.start", 2.3},
      {"attention.long.step_latency", 0.41},

      // Products with few rows.
      {"matrix_vector.lanes_in_flight", 4096},  // that keep one core busy
      {"matrix_vector.units_in_flight", 32},    // the same, for low-bit weights on the matrix units

      // Folding a norm into a product.
      {"fold_norms.most_elements", 100e3},  // that one core reads for the statistics

      // Running a depthwise convolution or a pool in the workgroups of the product before it.
      {"sequel.most_elements", 32e3},  // of the first operand, which each core reads
      {"sequel.most_terms", 2500},     // that it then sums for one channel

      // Cutting a product along its depth.
      {"split_depth.bytes_read", 55e3},   // by one core in a microsecond
      {"split_depth.share_bytes", 13e3},  // that one core writes and adds in a microsecond
      {"split_depth.dispatch", 5},
      {"split_depth.least_gain", 0.6},
  };
  return costs;
}

}  // namespace pumice
