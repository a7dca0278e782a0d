//! The parameters of a mixture.

use veduta_kernels::{Result, require};

/// Diagonal Gaussians. `means` and `deviations` have a row for each weight.
#[derive(Clone, Debug, PartialEq)]
pub struct Mixture {
    /// π_b.
    pub weights: Vec<f32>,
    /// μ_b: the prototypes.
    pub means: Vec<f32>,
    /// ψ_b.
    pub deviations: Vec<f32>,
    /// With this, any bin may be taken over by a foreground class.
    pub occlusion: Option<Occlusion>,
}

/// What the occluded background model adds to a mixture.
#[derive(Clone, Debug, PartialEq)]
pub struct Occlusion {
    /// α_b, a row a prototype: how likely each bin is to be salient, strictly between 0 and 1.
    pub peculiarity: Vec<f32>,
    /// μ_n, of the foreground class.
    pub means: Vec<f32>,
    /// ψ_n.
    pub deviations: Vec<f32>,
}

impl Mixture {
    /// The number of components.
    pub fn component_count(&self) -> usize {
        self.weights.len()
    }

    /// The number of dimensions, or why these parameters are no mixture.
    pub fn validate(&self) -> Result<usize> {
        let (size, bins) = (
            self.means.len(),
            self.means
                .len()
                .checked_div(self.component_count())
                .unwrap_or(0),
        );
        require!(
            bins > 0 && size == bins * self.component_count() && self.deviations.len() == size,
            "means and deviations need one row for each weight"
        );
        // Their squares must be normal numbers in f32.
        let positive = |values: &[f32]| values.iter().all(|value| (1e-15..1e15).contains(value));
        require!(
            positive(&self.weights) && positive(&self.deviations),
            "weights and deviations must be positive"
        );
        if let Some(Occlusion {
            peculiarity,
            means,
            deviations,
        }) = &self.occlusion
        {
            require!(
                peculiarity.len() == size && means.len() == bins && deviations.len() == bins,
                "the foreground class does not fit the prototypes"
            );
            require!(
                positive(deviations) && peculiarity.iter().all(|&share| share > 0.0 && share < 1.0),
                "foreground deviations must be positive, and peculiarity between 0 and 1"
            );
        }
        Ok(bins)
    }
}

// MIGRATION-BEGIN
#[allow(missing_docs)]
impl Mixture {
    pub fn count(&self) -> usize {
        Self::component_count(self)
    }
    pub fn check(&self) -> Result<usize> {
        Self::validate(self)
    }
}
// MIGRATION-END
