"""Trains digits.tflite, a small convolutional classifier of scikit-learn's 8x8 handwritten digits.

Needs `pip install tensorflow-cpu "numpy<2.6" scikit-learn`.
The file comes from TensorFlow's own converter, as most users' do.
Its input is pixel intensities from 0 to 16, and its output is each digit's probability.
"""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

keras.utils.set_random_seed(0)
digits = load_digits()
images = digits.images[..., None].astype(np.float32)
train_images, test_images, train_labels, test_labels = train_test_split(images, digits.target, random_state=0)

model = keras.Sequential(
    [
        keras.Input((8, 8, 1), name="image"),
        keras.layers.Rescaling(1 / 16),
        keras.layers.Conv2D(32, 3, padding="same", activation="relu"),
        keras.layers.SeparableConv2D(64, 3, padding="same", activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Conv2D(32, 3, padding="same", activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(train_images, train_labels, epochs=25, verbose=0)
print(f"accuracy on held-out images: {model.evaluate(test_images, test_labels, verbose=0)[1]:.1%}")


class Classifier(tf.Module):
    def __init__(self):
        self.weights = [variable.value for variable in model.weights]

    @tf.function(input_signature=[tf.TensorSpec((1, 8, 8, 1), name="image")])
    def classify(self, image):
        return {"probabilities": model(image)}


classifier = Classifier()
converter = tf.lite.TFLiteConverter.from_concrete_functions([classifier.classify.get_concrete_function()], classifier)
converter.optimizations = [tf.lite.Optimize.DEFAULT]
converter.representative_dataset = lambda: ([image[None]] for image in train_images[:300])
Path(__file__).with_name("digits.tflite").write_bytes(converter.convert())
