// RUN: tensorkiln opt -p dispatch-bufferize --split-input-file | filecheck

// A temporary that is only copied to the state is computed directly in the state buffer.
// CHECK-LABEL: "dispatch.entry"
// CHECK-NOT:   dispatch.alloc
// CHECK:       dispatch.fill
// CHECK-NOT:   dispatch.copy
"dispatch.entry"() ({
  %input = "dispatch.input"() {bytes = 4, index = 0} : () -> !dispatch.buffer
  %state = "dispatch.state"() {bytes = 16, name = "s"} : () -> !dispatch.buffer
  %temporary = "dispatch.alloc"() {bytes = 16} : () -> !dispatch.buffer
  %x = "dispatch.view"(%input) : (!dispatch.buffer) -> !dispatch.view<f32>
  %t = "dispatch.view"(%temporary) {axes = [[4, 1]]} : (!dispatch.buffer) -> !dispatch.view<f32>
  %s = "dispatch.view"(%state) {axes = [[4, 1]]} : (!dispatch.buffer) -> !dispatch.view<f32>
  "dispatch.fill"(%x, %t) : (!dispatch.view<f32>, !dispatch.view<f32>) -> ()
  "dispatch.copy"(%t, %s) : (!dispatch.view<f32>, !dispatch.view<f32>) -> ()
}) {sym_name = "main", input_count = 1} : () -> ()

// -----

// The copy is retained if the old state is read between the fill and the copy.
// CHECK-LABEL: "dispatch.entry"
// CHECK:       dispatch.alloc
// CHECK:       dispatch.copy
// CHECK-NEXT:  dispatch.copy
"dispatch.entry"() ({
  %input = "dispatch.input"() {bytes = 4, index = 0} : () -> !dispatch.buffer
  %output = "dispatch.output"() {bytes = 16, index = 0} : () -> !dispatch.buffer
  %state = "dispatch.state"() {bytes = 16, name = "s"} : () -> !dispatch.buffer
  %temporary = "dispatch.alloc"() {bytes = 16} : () -> !dispatch.buffer
  %x = "dispatch.view"(%input) : (!dispatch.buffer) -> !dispatch.view<f32>
  %y = "dispatch.view"(%output) {axes = [[4, 1]]} : (!dispatch.buffer) -> !dispatch.view<f32>
  %t = "dispatch.view"(%temporary) {axes = [[4, 1]]} : (!dispatch.buffer) -> !dispatch.view<f32>
  %s = "dispatch.view"(%state) {axes = [[4, 1]]} : (!dispatch.buffer) -> !dispatch.view<f32>
  "dispatch.fill"(%x, %t) : (!dispatch.view<f32>, !dispatch.view<f32>) -> ()
  "dispatch.copy"(%s, %y) : (!dispatch.view<f32>, !dispatch.view<f32>) -> ()
  "dispatch.copy"(%t, %s) : (!dispatch.view<f32>, !dispatch.view<f32>) -> ()
}) {sym_name = "main", input_count = 1} : () -> ()
