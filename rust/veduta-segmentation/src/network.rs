//! A residual network of per-cell layers, whose only spatial mixing is [`pooling`].
//!
//! ```text
//! h      = stem((x − centre) · scale)
//! h     += down(pool(relu(up(h))))        for each block
//! logits = output(h)
//! ```
//!
//! Every layer is affine. A block can therefore compare a cell with its neighbours, with the cells
//! above and below it, and with the whole photo, at the cost of two small matrix products.

use fearless_simd::{dispatch, prelude::*};
use fearless_simd_macros::simd;
use veduta_kernels::math::add_scaled;
use veduta_kernels::matmul::{Matrix, PackedMatrix};
use veduta_kernels::{LANES, Result, isa, pad_length, require};

use crate::pooling::{self, PoolingRadii};
use crate::{INPUT_COUNT, LabelGrid, NetworkInput, UNKNOWN_LABEL};

/// An affine layer.
#[derive(Clone)]
pub struct Layer {
    /// One row of weights per input, followed by a row of biases.
    pub values: Vec<f32>,
    /// The number of values per row.
    pub output_count: usize,
}

impl Layer {
    pub(crate) fn input_count(&self) -> usize {
        self.values.len() / self.output_count - 1
    }

    pub(crate) fn weights(&self) -> Matrix<'_> {
        Matrix::from_rows(
            &self.values[..self.input_count() * self.output_count],
            self.output_count,
        )
    }
}

/// A fitted network, packed for this CPU.
pub struct Network {
    centre: Vec<f32>,
    scale: Vec<f32>,
    pooling_radii: Vec<PoolingRadii>,
    layers: Vec<Layer>,
    packed: Vec<PackedMatrix>,
}

/// The result of a forward pass on one photo.
pub struct NetworkOutput {
    /// Each cell's class.
    pub grid: LabelGrid,
    /// The square root of each hidden unit's mean activation, for out-of-distribution detection.
    pub summary: Vec<f32>,
}

/// The values of the forward pass that backpropagation needs.
pub(crate) struct ForwardTrace {
    /// The dropout multiplier of each hidden unit.
    pub dropout_scales: Vec<f32>,
    /// The input of each layer.
    pub layer_inputs: Vec<Vec<f32>>,
    /// Each block's hidden activations, before pooling.
    pub activations: Vec<Vec<f32>>,
}

impl Network {
    /// `layers` are the stem, each block's up and down projections, and the output layer. A block
    /// has sixteen hidden units per entry of `pooling_radii`.
    pub fn new(
        centre: Vec<f32>,
        scale: Vec<f32>,
        pooling_radii: Vec<PoolingRadii>,
        layers: Vec<Layer>,
    ) -> Result<Self> {
        require!(
            layers.len() >= 2 && layers.len().is_multiple_of(2) && !pooling_radii.is_empty(),
            "a network needs a stem, two layers per block, an output layer and pooling radii"
        );
        let (width, class_count) = (
            layers[0].output_count,
            layers[layers.len() - 1].output_count,
        );
        let shapes = Self::compute_layer_shapes(
            width,
            layers.len() / 2 - 1,
            pooling_radii.len(),
            class_count,
        );
        let has_shape = |(layer, &[input_count, output_count]): (&Layer, &[usize; 2])| {
            layer.output_count == output_count
                && layer.values.len() == (input_count + 1) * output_count
        };
        require!(
            [centre.len(), scale.len()] == [INPUT_COUNT; 2]
                && width > 0
                && width.is_multiple_of(LANES)
                && (2..=UNKNOWN_LABEL.into()).contains(&class_count)
                && layers.iter().zip(&shapes).all(has_shape),
            "the layer shapes are inconsistent, or do not give 2 to {UNKNOWN_LABEL} classes"
        );
        let packed = layers
            .iter()
            .map(|layer| PackedMatrix::new(layer.weights()))
            .collect();
        Ok(Self {
            centre,
            scale,
            pooling_radii,
            layers,
            packed,
        })
    }

    /// Returns each layer's input and output counts.
    pub(crate) fn compute_layer_shapes(
        width: usize,
        block_count: usize,
        group_count: usize,
        class_count: usize,
    ) -> Vec<[usize; 2]> {
        let block = [[width, group_count * LANES], [group_count * LANES, width]];
        [
            &[[INPUT_COUNT, width]][..],
            &block.repeat(block_count),
            &[[width, class_count]],
        ]
        .concat()
    }

    /// Returns the arguments of [`Self::new`].
    pub fn into_parts(self) -> (Vec<f32>, Vec<f32>, Vec<PoolingRadii>, Vec<Layer>) {
        (self.centre, self.scale, self.pooling_radii, self.layers)
    }

    pub(crate) fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// The number of classes.
    pub fn class_count(&self) -> usize {
        self.layers[self.layers.len() - 1].output_count
    }

    /// The length of [`NetworkOutput::summary`].
    pub fn summary_length(&self) -> usize {
        (self.layers.len() / 2 - 1) * self.pooling_radii.len() * LANES
    }

    /// Predicts the class of each cell of `inputs`.
    pub fn predict_cells(&self, inputs: NetworkInput) -> NetworkOutput {
        let (shape, mut summary) = (inputs.shape, vec![]);
        let probabilities = self.forward(inputs, &mut summary, None);
        let rows = probabilities.chunks_exact(pad_length(self.class_count()));
        let grid = LabelGrid::from_probabilities(rows.map(|row| &row[..self.class_count()]), shape);
        summary.iter_mut().for_each(|mean| *mean = mean.sqrt());
        NetworkOutput { grid, summary }
    }

    /// Returns each cell's class probabilities in padded rows, and appends mean activations to
    /// `summary`.
    pub(crate) fn forward(
        &self,
        inputs: NetworkInput,
        summary: &mut Vec<f32>,
        mut trace: Option<&mut ForwardTrace>,
    ) -> Vec<f32> {
        let (NetworkInput { mut values, shape }, hidden_count) =
            (inputs, self.pooling_radii.len() * LANES);
        for cell in values.as_chunks_mut::<INPUT_COUNT>().0 {
            for ((value, centre), scale) in cell.iter_mut().zip(&self.centre).zip(&self.scale) {
                *value = (*value - centre) * scale;
            }
        }
        let apply_layer = |layer_index: usize,
                           input: &[f32],
                           output: &mut Vec<f32>,
                           trace: &mut Option<&mut ForwardTrace>| {
            let layer = &self.layers[layer_index];
            let mut biases = layer.values[layer.input_count() * layer.output_count..].to_vec();
            biases.resize(pad_length(layer.output_count), 0.0);
            if output.is_empty() {
                (0..shape[0] * shape[1]).for_each(|_| output.extend_from_slice(&biases));
            } else {
                dispatch!(isa::get_level(), simd => add_to_rows(simd, output, &biases));
            }
            self.packed[layer_index]
                .multiply_add(Matrix::from_rows(input, layer.input_count()), output);
            if let Some(trace) = trace {
                trace.layer_inputs.push(input.to_vec());
            }
        };
        let mut residual = Vec::with_capacity(shape[0] * shape[1] * self.layers[0].output_count);
        let (mut activations, ones) = (
            Vec::with_capacity(shape[0] * shape[1] * hidden_count),
            vec![1.0; hidden_count],
        );
        apply_layer(0, &values, &mut residual, &mut trace);
        for block in 0..self.layers.len() / 2 - 1 {
            apply_layer(2 * block + 1, &residual, &mut activations, &mut trace);
            let dropout_scales = trace.as_ref().map_or(&ones[..], |trace| {
                &trace.dropout_scales[block * hidden_count..][..hidden_count]
            });
            summary.extend(dispatch!(isa::get_level(), simd =>
                apply_relu(simd, &mut activations, dropout_scales)));
            if let Some(trace) = &mut trace {
                trace.activations.push(activations.clone());
            }
            pooling::pool_means(&mut activations, shape, &self.pooling_radii);
            apply_layer(2 * block + 2, &activations, &mut residual, &mut trace);
            activations.clear();
        }
        apply_layer(
            self.layers.len() - 1,
            &residual,
            &mut activations,
            &mut trace,
        );
        dispatch!(isa::get_level(), simd =>
            apply_softmax(simd, &mut activations, self.class_count()));
        activations
    }

    /// Returns the gradient of each layer's `values`, given `output_gradients` of the logits in
    /// padded rows.
    pub(crate) fn backward(
        &self,
        trace: &ForwardTrace,
        shape: [usize; 2],
        output_gradients: &[f32],
        transposed: &[PackedMatrix],
    ) -> Vec<Vec<f32>> {
        let (cell_count, hidden_count) = (shape[0] * shape[1], self.pooling_radii.len() * LANES);
        let mut gradients = vec![vec![]; self.layers.len()];
        let mut store_gradient = |layer_index: usize, output_gradients: Matrix| {
            let (packed, layer) = (
                PackedMatrix::new(output_gradients),
                &self.layers[layer_index],
            );
            let inputs = Matrix::from_rows(&trace.layer_inputs[layer_index], layer.input_count());
            gradients[layer_index] = packed.multiply_to_vec(inputs.transpose());
            gradients[layer_index].extend(
                packed.multiply_to_vec(Matrix::from_rows(&vec![1.0; cell_count], cell_count)),
            );
        };
        let (output_layer, width) = (self.layers.len() - 1, self.layers[0].output_count);
        let logit_gradients = Matrix::from_rows(output_gradients, pad_length(self.class_count()))
            .slice(0..cell_count, 0..self.class_count());
        store_gradient(output_layer, logit_gradients);
        let mut residual_gradients = transposed[output_layer].multiply_to_vec(logit_gradients);
        for (block, activations) in trace.activations.iter().enumerate().rev() {
            store_gradient(2 * block + 2, Matrix::from_rows(&residual_gradients, width));
            let mut hidden_gradients = transposed[2 * block + 2]
                .multiply_to_vec(Matrix::from_rows(&residual_gradients, width));
            pooling::backpropagate_pooling(&mut hidden_gradients, shape, &self.pooling_radii);
            let dropout_scales = &trace.dropout_scales[block * hidden_count..][..hidden_count];
            dispatch!(isa::get_level(), simd =>
                backpropagate_relu(simd, &mut hidden_gradients, activations, dropout_scales));
            store_gradient(
                2 * block + 1,
                Matrix::from_rows(&hidden_gradients, hidden_count),
            );
            transposed[2 * block + 1].multiply_add(
                Matrix::from_rows(&hidden_gradients, hidden_count),
                &mut residual_gradients,
            );
        }
        store_gradient(0, Matrix::from_rows(&residual_gradients, width));
        gradients
    }
}

#[simd]
fn add_to_rows<S: Simd>(simd: S, rows: &mut [f32], values: &[f32]) {
    for row in rows.chunks_exact_mut(values.len()) {
        add_scaled(simd, row, 1.0, values);
    }
}

/// Applies ReLU and dropout in place, and returns each unit's mean.
#[simd]
fn apply_relu<S: Simd>(_: S, activations: &mut [f32], dropout_scales: &[f32]) -> Vec<f32> {
    let (mut means, inverse_cell_count) = (
        vec![0.0; dropout_scales.len()],
        dropout_scales.len() as f32 / activations.len() as f32,
    );
    for cell in activations.chunks_exact_mut(dropout_scales.len()) {
        for ((activation, scale), mean) in cell.iter_mut().zip(dropout_scales).zip(&mut means) {
            *activation = if *activation > 0.0 {
                *activation * scale
            } else {
                0.0
            };
            *mean += inverse_cell_count * *activation;
        }
    }
    means
}

#[simd]
fn backpropagate_relu<S: Simd>(
    _: S,
    gradients: &mut [f32],
    activations: &[f32],
    dropout_scales: &[f32],
) {
    for (gradients, activations) in gradients
        .chunks_exact_mut(dropout_scales.len())
        .zip(activations.chunks_exact(dropout_scales.len()))
    {
        for ((gradient, activation), scale) in
            gradients.iter_mut().zip(activations).zip(dropout_scales)
        {
            *gradient = if *activation > 0.0 {
                *gradient * scale
            } else {
                0.0
            };
        }
    }
}

#[simd]
fn apply_softmax<S: Simd>(simd: S, logits: &mut [f32], class_count: usize) {
    use veduta_kernels::math::{as_vectors_mut, exp2, find_min_max, load_vector};
    for row in logits.chunks_exact_mut(pad_length(class_count)) {
        row[class_count..].fill(f32::MIN);
        let (max_logit, mut total) = (find_min_max(simd, row).1, 0.0);
        for vector in as_vectors_mut(row) {
            let exponentials =
                exp2((load_vector(simd, vector) - max_logit) * std::f32::consts::LOG2_E);
            total += exponentials.reduce_sum();
            exponentials.store_slice(vector);
        }
        for vector in as_vectors_mut(row) {
            (load_vector(simd, vector) * (1.0 / total)).store_slice(vector);
        }
    }
}
