// What the forward and backward passes of the task-aligned loss share.
#pragma once

#include "cpu/anchor_free.h"

namespace yk::YK_ISA {

// The run's class loss, as if every anchor were background.
float background_loss(const AlignedLoss&, const CellRun&);

}  // namespace yk::YK_ISA
