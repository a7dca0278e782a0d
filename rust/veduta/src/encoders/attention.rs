//! Attention pooling, with which SigLIP turns its tokens x_t into one embedding, of unit length.
//!
//! ```text
//! a_ht = softmax_t(q_h · x_t)
//! p    = O · concat_h(V_h Σ_t a_ht x_t + v_h) + o
//! u    = U (p − mean p) / σ + b
//! sums = p + D (g ⊙ u) + d
//! ```
//!
//! σ is the deviation of p, and g ⊙ u is the GELU of u. With a, σ and g held at their values for the
//! photo, the sums are affine in the tokens, so a score decomposes exactly over them. The
//! constants v, o, b and d make up the non-spatial term.

use std::f32::consts::FRAC_2_PI;

use veduta_kernels::matmul::{Matrix, PackedMatrix};
use veduta_kernels::require;
use veduta_kernels::rows::compute_row_products;

use super::{Attribution, Encoder, compute_unit_gains};
use crate::file::{Array, Tensors};
use crate::{Photo, Result, schema};

pub(super) struct AttentionPooling {
    cells: schema::Cells,
    queries: Array<f32>,
    values: Affine,
    output: Affine,
    up: Affine,
    down: Affine,
    epsilon: f32,
}

/// The activations of one forward pass.
struct ForwardPass {
    tokens: Vec<f32>,
    /// One row per head.
    attention: Vec<f32>,
    deviation: f32,
    gates: Vec<f32>,
    sums: Vec<f32>,
}

impl AttentionPooling {
    pub fn new(saved: &schema::AttentionPooling, tensors: &Tensors) -> Result<Self> {
        let queries = tensors.get_array::<f32>(&saved.queries, &[None, None])?;
        let (heads, width) = (queries.axis_length(0), queries.axis_length(1));
        require!(
            !queries.is_empty() && width.is_multiple_of(heads) && saved.epsilon > 0.0,
            "expected a head count that divides the {width} channels, and a positive epsilon"
        );
        let up = Affine::load(&saved.up, None, width, tensors)?;
        Ok(Self {
            cells: saved.cells.clone(),
            queries,
            values: Affine::load(&saved.values, Some(width), width, tensors)?,
            output: Affine::load(&saved.output, Some(width), width, tensors)?,
            down: Affine::load(&saved.down, Some(width), up.biases.len(), tensors)?,
            up,
            epsilon: saved.epsilon,
        })
    }

    fn run_forward_pass(&self, photo: &Photo) -> Result<ForwardPass> {
        let ([grid], width) = (&*photo.get_single_grid(&self.cells)?, self.length());
        let [rows, columns, channels] = grid.shape();
        require!(
            channels == width,
            "expected cells of {width} channels, not {channels}"
        );
        // A network's cells are the signed roots of its tokens.
        let tokens: Vec<_> = grid.values().iter().map(|root| root * root.abs()).collect();
        let queries: Vec<_> = self.queries.chunks_exact(width).collect();
        let mut attention = compute_row_products(&queries, &tokens);
        attention
            .chunks_exact_mut(rows * columns)
            .for_each(apply_softmax);
        let attended = PackedMatrix::new(Matrix::from_rows(&tokens, width))
            .multiply_to_vec(Matrix::from_rows(&attention, rows * columns));
        let heads = attended
            .chunks_exact(width)
            .zip(self.iterate_value_weights());
        let values =
            heads.flat_map(|(attended, weights)| compute_row_products(&[attended], weights));
        let pooled = self
            .output
            .apply_layer(&add_vectors(values.collect(), &self.values.biases));

        let centred = subtract_mean(&pooled);
        let variance = compute_row_products(&[&centred], &centred)[0] / width as f32;
        let deviation = (variance + self.epsilon).sqrt();
        let normalised: Vec<_> = centred.iter().map(|value| value / deviation).collect();
        let hidden = self.up.apply_layer(&normalised);
        let gates: Vec<_> = hidden.iter().copied().map(compute_gelu_gate).collect();
        let sums = add_vectors(
            self.down.apply_layer(&multiply_vectors(hidden, &gates)),
            &pooled,
        );
        Ok(ForwardPass {
            tokens,
            attention,
            deviation,
            gates,
            sums,
        })
    }

    /// Each head's V_h.
    fn iterate_value_weights(&self) -> impl Iterator<Item = &[f32]> {
        let weights = &self.values.weights;
        weights.chunks_exact(weights.len() / self.queries.axis_length(0))
    }
}

impl Encoder for AttentionPooling {
    fn family(&self) -> &'static str {
        "network"
    }

    fn cells(&self) -> &schema::Cells {
        &self.cells
    }

    fn length(&self) -> usize {
        self.queries.axis_length(1)
    }

    fn compute_sums(&self, photo: &Photo) -> Result<Vec<f32>> {
        Ok(self.run_forward_pass(photo)?.sums)
    }

    fn compute_gains(&self, sums: &[f32]) -> Vec<f32> {
        compute_unit_gains(sums)
    }

    fn compute_attribution(
        &self,
        photo: &Photo,
        sums: &[f32],
        weights: &[f32],
    ) -> Result<Attribution> {
        let (pass, width) = (self.run_forward_pass(photo)?, self.length());
        let hidden_gradient = multiply_vectors(
            backpropagate_linear(weights, &self.down.weights),
            &pass.gates,
        );
        let normalised_gradient =
            subtract_mean(&backpropagate_linear(&hidden_gradient, &self.up.weights));
        let pooled_gradient = normalised_gradient
            .iter()
            .map(|slope| slope / pass.deviation);
        let value_gradient = backpropagate_linear(
            &add_vectors(pooled_gradient.collect(), weights),
            &self.output.weights,
        );

        let mut contributions = vec![0.0; pass.tokens.len() / width];
        let heads = value_gradient.chunks_exact(width / self.queries.axis_length(0));
        let attention = pass.attention.chunks_exact(contributions.len());
        for ((gradient, head_weights), attention) in
            heads.zip(self.iterate_value_weights()).zip(attention)
        {
            let token_scores = compute_row_products(
                &[&backpropagate_linear(gradient, head_weights)],
                &pass.tokens,
            );
            contributions = add_vectors(contributions, &multiply_vectors(token_scores, attention));
        }
        Ok(Attribution {
            boxes: photo.get_single_grid(&self.cells)?[0].cell_boxes(),
            non_spatial_term: compute_row_products(&[weights], sums)[0]
                - contributions.iter().sum::<f32>(),
            contributions,
            ..Default::default()
        })
    }
}

struct Affine {
    weights: Array<f32>,
    biases: Array<f32>,
}

impl Affine {
    fn load(
        saved: &schema::Affine,
        outputs: Option<usize>,
        inputs: usize,
        tensors: &Tensors,
    ) -> Result<Self> {
        let weights = tensors.get_array::<f32>(&saved.weights, &[outputs, Some(inputs)])?;
        require!(!weights.is_empty(), "a layer is empty");
        let biases = tensors.get_array(&saved.biases, &[Some(weights.axis_length(0))])?;
        Ok(Self { weights, biases })
    }

    fn apply_layer(&self, inputs: &[f32]) -> Vec<f32> {
        add_vectors(compute_row_products(&[inputs], &self.weights), &self.biases)
    }
}

/// Returns weightsᵀ · gradient: the gradient at a layer's input, from that at its output.
fn backpropagate_linear(gradient: &[f32], weights: &[f32]) -> Vec<f32> {
    let mut sums = vec![0.0; weights.len() / gradient.len()];
    for (slope, row) in gradient.iter().zip(weights.chunks_exact(sums.len())) {
        for (sum, weight) in sums.iter_mut().zip(row) {
            *sum += slope * weight;
        }
    }
    sums
}

fn add_vectors(values: Vec<f32>, others: &[f32]) -> Vec<f32> {
    values.into_iter().zip(others).map(|(a, b)| a + b).collect()
}

fn multiply_vectors(values: Vec<f32>, others: &[f32]) -> Vec<f32> {
    values.into_iter().zip(others).map(|(a, b)| a * b).collect()
}

fn subtract_mean(values: &[f32]) -> Vec<f32> {
    let mean = values.iter().sum::<f32>() / values.len() as f32;
    values.iter().map(|value| value - mean).collect()
}

fn apply_softmax(values: &mut [f32]) {
    let peak = values.iter().copied().fold(f32::MIN, f32::max);
    values.iter_mut().for_each(|v| *v = (*v - peak).exp());
    let total: f32 = values.iter().sum();
    values.iter_mut().for_each(|value| *value /= total);
}

/// GELU(u) / u, in the approximation with tanh.
fn compute_gelu_gate(u: f32) -> f32 {
    0.5 + 0.5 * (FRAC_2_PI.sqrt() * (u + 0.044715 * u.powi(3))).tanh()
}
