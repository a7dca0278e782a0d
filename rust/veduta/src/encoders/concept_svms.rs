//! The SVM variant of Perina et al. 2010: one RBF SVM per concept, on a fixed grid of regions.
//!
//! A region with the histogram h takes the concept with the greatest Σ_j β_j·exp(−γ‖√h − s_j‖²) + b.

use std::f32::consts::LOG2_E;

use fearless_simd::{dispatch, prelude::*};
use fearless_simd_macros::simd;
use veduta_kernels::math::{as_vectors, as_vectors_mut, dot, exp2, find_first_argmax, load_vector};
use veduta_kernels::matmul::{Matrix, PackedMatrix};
use veduta_kernels::{isa, pad_length, require};

use super::occurrences::Occurrences;
use super::{ConceptDescription, SectorLabels, Vocabulary};
use crate::file::{Array, Tensors};
use crate::{Photo, Result, schema};

pub(super) struct ConceptSvms {
    cells: schema::Cells,
    description: ConceptDescription,
    support: PackedMatrix,
    /// ‖s_j‖², padded.
    norms: Vec<f32>,
    duals: PackedMatrix,
    biases: Array<f32>,
    gamma: f32,
}

impl ConceptSvms {
    pub fn load(saved: &schema::ConceptSvms, tensors: &Tensors) -> Result<Occurrences<Self>> {
        let parts = saved.cells.as_sectors()?.list_histogram_parts();
        let bins = parts.last().map_or(0, |part| part.bins.end);
        let (support, biases) = (
            tensors.get_array::<f32>(&saved.support, &[None, Some(bins)])?,
            tensors.get_array(&saved.biases, &[None])?,
        );
        let duals = tensors.get_array::<f32>(
            &saved.duals,
            &[Some(support.axis_length(0)), Some(biases.len())],
        )?;
        require!(
            !support.is_empty() && !duals.is_empty() && saved.gamma >= 0.0,
            "the SVMs are empty, or gamma is negative"
        );
        let squares: Vec<_> = support.iter().map(|root| root * root).collect();
        let mut norms: Vec<f32> = squares
            .chunks_exact(bins)
            .map(|row| row.iter().sum())
            .collect();
        norms.resize(pad_length(norms.len()), 0.0);
        // A concept's prototype is the mean of its positive support vectors.
        let positives: Vec<_> = duals.iter().map(|dual| dual.max(0.0) + 1e-9).collect();
        let prototypes = PackedMatrix::new(Matrix::from_rows(&squares, bins))
            .multiply_to_vec(Matrix::from_rows(&positives, biases.len()).transpose());
        let svms = Self {
            cells: saved.cells.clone(),
            description: ConceptDescription {
                concept_count: biases.len(),
                names: saved.names.clone(),
                parts,
                prototypes,
                ..Default::default()
            },
            support: PackedMatrix::new(Matrix::from_rows(&support, bins).transpose()),
            norms,
            duals: PackedMatrix::new(Matrix::from_rows(&duals, biases.len())),
            biases,
            gamma: saved.gamma,
        };
        Ok(Occurrences::new(&saved.cells, svms))
    }
}

impl Vocabulary for ConceptSvms {
    fn describe_concepts(&self) -> ConceptDescription {
        self.description.clone()
    }

    fn label_sectors(&self, photo: &Photo) -> Result<SectorLabels> {
        let [grid] = &*photo.get_single_grid(&self.cells)?;
        let [rows, columns, bins] = grid.shape();
        let (regions, width) = (rows * columns, self.norms.len());
        let mut kernel = vec![0.0; regions * width];
        self.support
            .multiply(Matrix::from_rows(grid.values(), bins), &mut kernel);
        for (products, region) in kernel
            .chunks_exact_mut(width)
            .zip(grid.values().chunks_exact(bins))
        {
            dispatch!(isa::get_level(), simd => apply_rbf_kernel(simd, products, region, &self.norms, self.gamma));
        }
        let mut scores = self.duals.multiply_to_vec(
            Matrix::from_rows(&kernel, width).slice(0..regions, 0..self.duals.depth()),
        );
        let select_concept = |scores: &mut [f32]| {
            scores
                .iter_mut()
                .zip(self.biases.iter())
                .for_each(|(score, bias)| *score += bias);
            let label = find_first_argmax(scores);
            (label, scores[label])
        };
        let (labels, fit_scores) = scores
            .chunks_exact_mut(self.biases.len())
            .map(select_concept)
            .unzip();
        Ok(SectorLabels {
            shape: [rows, columns],
            labels,
            fit_scores,
            levels: vec![0; regions],
        })
    }
}

/// Turns a region's dot products with the support vectors into values of the kernel.
#[simd]
fn apply_rbf_kernel<S: Simd>(
    simd: S,
    products: &mut [f32],
    region: &[f32],
    norms: &[f32],
    gamma: f32,
) {
    let squared_norm = dot(simd, region, region);
    for (products, norms) in as_vectors_mut(products).iter_mut().zip(as_vectors(norms)) {
        let squared_distances =
            load_vector(simd, products).mul_add(-2.0, load_vector(simd, norms) + squared_norm);
        exp2(squared_distances * (-gamma * LOG2_E)).store_slice(products);
    }
}
