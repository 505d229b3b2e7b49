// RUN: tensorkiln opt --split-input-file --verify-diagnostics

"dispatch.entry"() ({
  %input = "dispatch.input"() {bytes = 16, index = 0} : () -> !dispatch.buffer
  // expected-error@+1 {{elements 1 to 4 exceed a buffer of 16 bytes}}
  %x = "dispatch.view"(%input) {axes = [[4, 1]], offset = 1} : (!dispatch.buffer) -> !dispatch.view<f32>
}) {sym_name = "main", input_count = 1} : () -> ()

// -----

"dispatch.entry"() ({
  %input = "dispatch.input"() {bytes = 16, index = 0} : () -> !dispatch.buffer
  %x = "dispatch.view"(%input) {axes = [[4, 1]]} : (!dispatch.buffer) -> !dispatch.view<f32>
  %y = "dispatch.view"(%input) {axes = [[2, 1]]} : (!dispatch.buffer) -> !dispatch.view<f32>
  // expected-error@+1 {{differ in size or element type}}
  "dispatch.copy"(%x, %y) : (!dispatch.view<f32>, !dispatch.view<f32>) -> ()
}) {sym_name = "main", input_count = 1} : () -> ()
