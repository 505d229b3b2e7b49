/* Classifies a handwritten digit with a compiled library.
 *
 *     tensorkiln compile examples/digits.tflite -o digits.so
 *     cc examples/classify.c -I. digits.so -Wl,-rpath,. -o classify && ./classify
 */
#include <stdio.h>

#include "digits.h"

static const DIGITS_INPUT_0_TYPE image[DIGITS_INPUT_0_ELEMENTS] = {
    0, 0, 9, 15, 16, 12, 1, 0,
    0, 2, 10, 4, 5, 16, 4, 0,
    0, 0, 0, 0, 9, 14, 1, 0,
    0, 0, 2, 14, 16, 5, 0, 0,
    0, 0, 0, 3, 9, 15, 4, 0,
    0, 0, 0, 0, 0, 13, 9, 0,
    0, 1, 8, 4, 7, 16, 6, 0,
    0, 0, 10, 16, 15, 8, 0, 0,
};

int main(void) {
  digits_context *context = digits_create(1);
  if (!context) {
    fputs("no memory, or this CPU lacks a feature that the library needs\n", stderr);
    return 1;
  }

  DIGITS_OUTPUT_0_TYPE probabilities[DIGITS_OUTPUT_0_ELEMENTS];
  const void *inputs[] = {image};
  void *outputs[] = {probabilities};
  int error = digits_run(context, inputs, outputs);
  digits_destroy(context);
  if (error) {
    fprintf(stderr, "%s\n", digits_error(error));
    return 1;
  }

  int best = 0;
  for (int digit = 1; digit < DIGITS_OUTPUT_0_ELEMENTS; digit++)
    if (probabilities[digit] > probabilities[best]) best = digit;
  printf("%d (probability %.2f)\n", best, probabilities[best]);
  return 0;
}
