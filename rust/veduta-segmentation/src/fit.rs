//! Network training: AdamW on the cross-entropy of each labelled cell, over augmented views.
//!
//! The learning rate has a linear warm-up and a cosine decay. Dropout is spatial: it zeroes a
//! hidden unit in a whole view, because neighbouring cells would compensate for a single dropped
//! cell.

use std::f32::consts::PI;

use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use rayon::prelude::*;
use veduta_kernels::matmul::PackedMatrix;
use veduta_kernels::{Adam, Monitor, Result, pad_length, require};

use crate::augmentation::AugmentedView;
use crate::network::ForwardTrace;
use crate::{
    INPUT_COUNT, Layer, Network, NetworkInput, PoolingRadii, TrainingExample, UNKNOWN_LABEL,
};

const WARM_UP_FRACTION: f32 = 0.05;
/// The number of photos from which each input's mean and standard deviation are estimated.
const STANDARDISATION_PHOTO_COUNT: usize = 64;
/// Bounds the scale of an input that is nearly constant in the training photos.
const MIN_DEVIATION: f32 = 0.05;

/// The hyperparameters of [`fit_network`].
#[derive(Clone, Copy, Debug)]
pub struct FitSettings {
    /// The number of pixels at the working size.
    pub area: usize,
    /// The number of optimiser steps.
    pub step_count: usize,
    /// The number of views per step.
    pub batch_size: usize,
    /// The peak learning rate.
    pub learning_rate: f32,
    /// Decoupled weight decay, as a multiple of the learning rate.
    pub weight_decay: f32,
    /// The fraction of hidden units that each view drops.
    pub dropout: f32,
}

impl Network {
    /// Initialises a network, whose input standardisation is estimated from `examples`.
    pub fn with_random_weights(
        examples: &[&TrainingExample],
        area: usize,
        pooling_radii: Vec<PoolingRadii>,
        [width, block_count, class_count]: [usize; 3],
        seed: u64,
    ) -> Result<Self> {
        let (mut sums, mut square_sums, mut cell_count) =
            ([0.0; INPUT_COUNT], [0.0; INPUT_COUNT], 0.0f64);
        for example in examples
            .iter()
            .step_by(examples.len().div_ceil(STANDARDISATION_PHOTO_COUNT).max(1))
        {
            for cell in NetworkInput::new(example.photo(), area)?
                .values
                .as_chunks::<INPUT_COUNT>()
                .0
            {
                for (input, &value) in cell.iter().enumerate() {
                    sums[input] += f64::from(value);
                    square_sums[input] += f64::from(value * value);
                }
                cell_count += 1.0;
            }
        }
        let centre = sums.map(|sum| sum / cell_count.max(1.0));
        let scale = (0..INPUT_COUNT).map(|input| {
            let variance = square_sums[input] / cell_count.max(1.0) - centre[input].powi(2);
            1.0 / (variance.max(0.0).sqrt() as f32).max(MIN_DEVIATION)
        });
        let mut rng = Pcg64::seed_from_u64(seed);
        let initialise_layer =
            |(layer_index, &[input_count, output_count]): (usize, &[usize; 2])| {
                // Residual branches start with a small gain, so the network needs no normalisation.
                let gain = if layer_index > 0 && layer_index % 2 == 0 {
                    0.3
                } else {
                    1.0
                };
                let bound = gain * (3.0 / input_count as f32).sqrt();
                let mut values: Vec<_> = (0..input_count * output_count)
                    .map(|_| rng.random_range(-bound..bound))
                    .collect();
                values.resize((input_count + 1) * output_count, 0.0);
                Layer {
                    values,
                    output_count,
                }
            };
        let layers =
            Self::compute_layer_shapes(width, block_count, pooling_radii.len(), class_count)
                .iter()
                .enumerate()
                .map(initialise_layer)
                .collect();
        Self::new(
            centre.map(|mean| mean as f32).into(),
            scale.collect(),
            pooling_radii,
            layers,
        )
    }
}

/// Continues training `network`. The result does not depend on the thread count.
pub fn fit_network(
    mut network: Network,
    examples: &[&TrainingExample],
    settings: &FitSettings,
    seed: u64,
    monitor: &Monitor,
) -> Result<Network> {
    let is_valid_label =
        |&label: &u8| label == UNKNOWN_LABEL || usize::from(label) < network.class_count();
    require!(
        !examples.is_empty()
            && examples
                .iter()
                .all(|example| example.mask().iter().all(is_valid_label)),
        "training needs at least one example, and masks with only the {} classes",
        network.class_count()
    );
    let mut optimisers: Vec<_> = network
        .layers()
        .iter()
        .map(|layer| Adam::new(layer.values.len()))
        .collect();
    let (mut queue, mut rng) = (vec![], Pcg64::seed_from_u64(seed));
    monitor.set_total_steps(settings.step_count);
    for step in 0..settings.step_count {
        let mut draw_example = |_| {
            if queue.is_empty() {
                queue.extend_from_slice(examples);
                queue.shuffle(&mut rng);
            }
            (
                queue.pop().expect("the queue was just refilled"),
                rng.random(),
            )
        };
        let minibatch: Vec<(&TrainingExample, u64)> =
            (0..settings.batch_size).map(&mut draw_example).collect();
        let transposed = pack_transposed_weights(&network);
        let compute_view_gradients = |&(example, seed): &(&TrainingExample, u64)| {
            let mut rng = Pcg64::seed_from_u64(seed);
            let view =
                example.sample_view(settings.area, pad_length(network.class_count()), &mut rng)?;
            let sample_dropout_scale =
                |_| f32::from(rng.random::<f32>() >= settings.dropout) / (1.0 - settings.dropout);
            Ok(compute_gradients(
                &network,
                &transposed,
                view,
                (0..network.summary_length())
                    .map(sample_dropout_scale)
                    .collect(),
            ))
        };
        let view_gradients = minibatch
            .par_iter()
            .map(compute_view_gradients)
            .collect::<Result<Vec<_>>>()?;
        let labelled_count = view_gradients
            .iter()
            .map(|(_, cell_count)| cell_count)
            .sum::<f32>()
            .max(1.0);

        let progress = (step as f32 + 0.5) / settings.step_count as f32;
        let learning_rate = settings.learning_rate
            * (progress / WARM_UP_FRACTION).min(1.0)
            * (1.0 + (PI * progress).cos())
            / 2.0;
        let (centre, scale, pooling_radii, mut layers) = network.into_parts();
        layers
            .par_iter_mut()
            .zip(&mut optimisers)
            .enumerate()
            .for_each(|(layer_index, (layer, optimiser))| {
                let mut mean_gradient = vec![0.0; layer.values.len()];
                for (gradients, _) in &view_gradients {
                    mean_gradient
                        .iter_mut()
                        .zip(&gradients[layer_index])
                        .for_each(|(mean, gradient)| *mean += gradient / labelled_count);
                }
                let weight_count = layer.input_count() * layer.output_count;
                layer.values[..weight_count]
                    .iter_mut()
                    .for_each(|weight| *weight *= 1.0 - learning_rate * settings.weight_decay);
                optimiser.step(&mut layer.values, &mean_gradient, learning_rate);
            });
        network = Network::new(centre, scale, pooling_radii, layers)?;
        monitor.advance(1)?;
    }
    Ok(network)
}

fn pack_transposed_weights(network: &Network) -> Vec<PackedMatrix> {
    let pack_layer = |layer: &Layer| PackedMatrix::new(layer.weights().transpose());
    network.layers().iter().map(pack_layer).collect()
}

/// Returns the gradients of the summed loss of `view`, and its number of labelled cells.
fn compute_gradients(
    network: &Network,
    transposed: &[PackedMatrix],
    view: AugmentedView,
    dropout_scales: Vec<f32>,
) -> (Vec<Vec<f32>>, f32) {
    let mut trace = ForwardTrace {
        dropout_scales,
        layer_inputs: vec![],
        activations: vec![],
    };
    let (shape, stride, mut labelled_count) =
        (view.inputs.shape, pad_length(network.class_count()), 0.0);
    let mut logit_gradients = network.forward(view.inputs, &mut vec![], Some(&mut trace));
    for (logit_gradients, targets) in logit_gradients
        .chunks_exact_mut(stride)
        .zip(view.targets.chunks_exact(stride))
    {
        let weight: f32 = targets.iter().sum();
        for (gradient, target) in logit_gradients.iter_mut().zip(targets) {
            // Subnormal gradients would slow every later matrix product.
            *gradient = if *gradient > 1e-9 {
                weight * *gradient
            } else {
                0.0
            } - target;
        }
        labelled_count += weight;
    }
    (
        network.backward(&trace, shape, &logit_gradients, transposed),
        labelled_count,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gradients_match_finite_differences() {
        let network =
            Network::with_random_weights(&[], 4096, vec![[0; 3], [2, 0, 1]], [16, 2, 3], 0)
                .unwrap();
        let (centre, _, pooling_radii, layers) = network.into_parts();
        let build_network = |layers| {
            Network::new(
                centre.clone(),
                vec![1.0; INPUT_COUNT],
                pooling_radii.clone(),
                layers,
            )
            .unwrap()
        };
        let build_input = || NetworkInput {
            values: (0..12 * INPUT_COUNT)
                .map(|n| (n as f32 * 0.37).sin())
                .collect(),
            shape: [4, 3],
        };
        let mut targets = vec![0.0; 12 * 16];
        (0..10).for_each(|cell| targets[16 * cell + cell % 3] = 1.0);
        let compute_loss = |layers| {
            let probabilities = build_network(layers).forward(build_input(), &mut vec![], None);
            -probabilities
                .iter()
                .zip(&targets)
                .map(|(p, t)| t * p.ln())
                .sum::<f32>()
        };
        let (network, view) = (
            build_network(layers.clone()),
            AugmentedView {
                inputs: build_input(),
                targets: targets.clone(),
            },
        );
        let (gradients, labelled_count) = compute_gradients(
            &network,
            &pack_transposed_weights(&network),
            view,
            vec![1.0; 64],
        );
        assert_eq!(labelled_count, 10.0);
        for (layer_index, layer_gradient) in gradients.iter().enumerate() {
            let norm = layer_gradient
                .iter()
                .map(|gradient| gradient * gradient)
                .sum::<f32>()
                .sqrt();
            let compute_perturbed_loss = |step: f32| {
                let mut layers = layers.clone();
                let values = layers[layer_index].values.iter_mut();
                values
                    .zip(layer_gradient)
                    .for_each(|(value, gradient)| *value += step * gradient / norm);
                compute_loss(layers)
            };
            let finite_difference =
                (compute_perturbed_loss(1e-3) - compute_perturbed_loss(-1e-3)) / 2e-3;
            assert!(
                (finite_difference / norm - 1.0).abs() < 0.02,
                "layer {layer_index}: the finite difference is {finite_difference}; expected {norm}"
            );
        }
    }
}
