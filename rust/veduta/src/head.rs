//! The linear head: scores = weights · vector + biases.

use veduta_kernels::require;
use veduta_kernels::rows::{
    QUANTISATION_BLOCK_SIZE, compute_quantised_row_products, compute_row_products,
    dequantise_blocks,
};

use crate::file::{Array, Tensors};
use crate::{Result, schema};

/// The lower bound on a block's peak magnitude, which gives a block of zeros a positive scale.
const MIN_BLOCK_PEAK: f32 = 1e-20;

#[derive(Clone)]
pub(crate) struct Head {
    pub weights: Weights,
    /// The stored biases plus the class offsets.
    pub biases: Vec<f32>,
    feature_count: usize,
}

/// A (classes, features) matrix. Quantised weights stay int8 in memory, because scoring many
/// classes is limited by memory bandwidth.
#[derive(Clone)]
pub(crate) enum Weights {
    Float(Array<f32>),
    Quantised {
        values: Array<i8>,
        /// (classes, blocks).
        scales: Array<f32>,
    },
}

impl Head {
    pub fn new(
        saved: &schema::Head,
        class_count: usize,
        feature_count: usize,
        tensors: &Tensors,
    ) -> Result<Self> {
        let mut biases = tensors
            .get_array::<f32>(&saved.biases, &[Some(class_count)])?
            .to_vec();
        if let Some(offsets) = &saved.offsets {
            let offsets = tensors.get_array::<f32>(offsets, &[Some(class_count)])?;
            for (bias, offset) in biases.iter_mut().zip(offsets.iter()) {
                *bias += offset;
            }
        }
        let shape = [Some(class_count), Some(feature_count)];
        let block_count = feature_count.div_ceil(QUANTISATION_BLOCK_SIZE);
        let weights = match &saved.scales {
            None => Weights::Float(tensors.get_array(&saved.weights, &shape)?),
            Some(scales) => Weights::Quantised {
                values: tensors.get_array(&saved.weights, &shape)?,
                scales: tensors.get_array(scales, &[Some(class_count), Some(block_count)])?,
            },
        };
        Ok(Self {
            weights,
            biases,
            feature_count,
        })
    }

    /// Returns the weights of `class` as f32.
    pub fn dequantise_row(&self, class: usize) -> Vec<f32> {
        let row = class * self.feature_count..(class + 1) * self.feature_count;
        match &self.weights {
            Weights::Float(values) => values[row].to_vec(),
            Weights::Quantised { values, scales } => {
                let block_count = self.feature_count.div_ceil(QUANTISATION_BLOCK_SIZE);
                let mut weights = vec![0.0; self.feature_count];
                dequantise_blocks(&values[row], &scales[class * block_count..], &mut weights);
                weights
            }
        }
    }

    /// Returns the (vectors, classes) matrix of scores.
    pub fn compute_scores(&self, vectors: &[&[f32]]) -> Result<Vec<f32>> {
        let feature_count = self.feature_count;
        require!(
            vectors.iter().all(|vector| vector.len() == feature_count),
            "expected vectors of {feature_count} values"
        );
        let mut scores = match &self.weights {
            Weights::Float(values) => compute_row_products(vectors, values),
            Weights::Quantised { values, scales } => {
                compute_quantised_row_products(vectors, values, scales)
            }
        };
        for (score, bias) in scores.iter_mut().zip(self.biases.iter().cycle()) {
            *score += bias;
        }
        require!(
            scores.iter().all(|score| score.is_finite()),
            "the model gives NaN or infinity"
        );
        Ok(scores)
    }
}

/// Returns the int8 values and the scales of `weights`, whose rows have `row_length` values. Each
/// block of a row has one scale, which maps its peak magnitude to 127. Ties round to even.
pub(crate) fn quantise_int8(weights: &[f32], row_length: usize) -> (Vec<i8>, Vec<f32>) {
    let mut values = Vec::with_capacity(weights.len());
    let mut scales = vec![];
    for row in weights.chunks(row_length) {
        for block in row.chunks(QUANTISATION_BLOCK_SIZE) {
            let magnitudes = block.iter().map(|weight| weight.abs());
            let scale = magnitudes.fold(MIN_BLOCK_PEAK, f32::max) / f32::from(i8::MAX);
            let quantise_weight = |weight: &f32| (weight / scale).round_ties_even() as i8;
            values.extend(block.iter().map(quantise_weight));
            scales.push(scale);
        }
    }
    (values, scales)
}
