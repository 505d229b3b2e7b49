// RUN: tensorkiln opt -p dispatch-assign-arena | filecheck
// RUN: tensorkiln opt -p dispatch-assign-schedules | filecheck --check-prefix SCHEDULE
// RUN: tensorkiln opt -p dispatch-assign-schedules -p dispatch-assign-arena -p dispatch-to-kernels -p k-select-instructions | filecheck --check-prefix KERNEL

// The first and the third temporary are never live together.
// CHECK:      lifetime = [0, 1], offset = 0
// CHECK-NEXT: lifetime = [1, 2], offset = 256
// CHECK-NEXT: lifetime = [2, 3], offset = 0
// CHECK:      arena_bytes = 512

// The cost model fills in a schedule's missing fields and preserves the specified ones.
// SCHEDULE:      schedule = {block = {{[0-9]+}} : i64, lanes = 2 : i64}

// The three copies with the default schedule share one kernel.
// KERNEL:     k.arena_bytes = 512
// KERNEL:     "k.load"({{.*}}) : (!k.pointer) -> vector<2xf32>
// KERNEL:     name = "copy_0"
// KERNEL:     name = "copy_1"
// KERNEL-NOT: name = "copy_2"
// KERNEL:     name = "entry_0"
"dispatch.entry"() ({
  %input = "dispatch.input"() {bytes = 256, index = 0} : () -> !dispatch.buffer
  %output = "dispatch.output"() {bytes = 256, index = 0} : () -> !dispatch.buffer
  %first = "dispatch.alloc"() {bytes = 256} : () -> !dispatch.buffer
  %second = "dispatch.alloc"() {bytes = 256} : () -> !dispatch.buffer
  %third = "dispatch.alloc"() {bytes = 256} : () -> !dispatch.buffer
  %x = "dispatch.view"(%input) {axes = [[64, 1]]} : (!dispatch.buffer) -> !dispatch.view<f32>
  %a = "dispatch.view"(%first) {axes = [[64, 1]]} : (!dispatch.buffer) -> !dispatch.view<f32>
  %b = "dispatch.view"(%second) {axes = [[64, 1]]} : (!dispatch.buffer) -> !dispatch.view<f32>
  %c = "dispatch.view"(%third) {axes = [[64, 1]]} : (!dispatch.buffer) -> !dispatch.view<f32>
  %y = "dispatch.view"(%output) {axes = [[64, 1]]} : (!dispatch.buffer) -> !dispatch.view<f32>
  "dispatch.copy"(%x, %a) {schedule = {lanes = 2}} : (!dispatch.view<f32>, !dispatch.view<f32>) -> ()
  "dispatch.copy"(%a, %b) : (!dispatch.view<f32>, !dispatch.view<f32>) -> ()
  "dispatch.copy"(%b, %c) : (!dispatch.view<f32>, !dispatch.view<f32>) -> ()
  "dispatch.copy"(%c, %y) : (!dispatch.view<f32>, !dispatch.view<f32>) -> ()
}) {sym_name = "main", input_count = 1} : () -> ()
