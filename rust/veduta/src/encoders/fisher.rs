//! Improved Fisher vectors (Perronnin et al. 2010) of windows over any cells.
//!
//! The equations are in `veduta_mixture`. There is one unit vector for the whole photo and, if there
//! are several, one for each band. They are weighted, and scaled to unit length together.

use veduta_image::{WindowShape, Windows};
use veduta_kernels::require;
use veduta_mixture::Gaussians;

use super::{Attribution, Encoder, validate_band_count};
use crate::file::Tensors;
use crate::{Photo, Result, schema};

pub(super) struct FisherVectors {
    cells: schema::Cells,
    shape: WindowShape,
    /// The L2 norm of each region's vector.
    norms: Vec<f32>,
    fisher: veduta_mixture::FisherVectors,
}

impl FisherVectors {
    pub fn new(saved: &schema::FisherVectors, tensors: &Tensors) -> Result<Self> {
        validate_band_count(saved.bands)?;
        let projection = saved.projection.load(saved.window, tensors)?;
        let vocabulary =
            Gaussians::new(&saved.mixture.load(tensors)?, saved.projection.odd_length)?;
        let band_weight = saved.band_weight.unwrap_or(1.0);
        require!(
            (1e-6..1e6).contains(&band_weight),
            "band_weight is {band_weight}; expected 1e-6 to 1e6"
        );
        let mut weights = vec![band_weight; saved.bands + usize::from(saved.bands > 1)];
        weights[0] = 1.0;
        let total: f32 = weights.iter().sum();
        Ok(Self {
            norms: weights
                .iter()
                .map(|weight| (weight / total).sqrt())
                .collect(),
            cells: saved.cells.clone(),
            shape: WindowShape {
                size: saved.window,
                stride: saved.stride,
                band_count: saved.bands,
            },
            fisher: veduta_mixture::FisherVectors::new(projection, vocabulary)?,
        })
    }

    fn extract_windows(&self, photo: &Photo) -> Result<Windows> {
        photo.extract_windows(&self.cells, self.shape)
    }
}

impl Encoder for FisherVectors {
    fn family(&self) -> &'static str {
        "texture"
    }

    fn cells(&self) -> &schema::Cells {
        &self.cells
    }

    fn length(&self) -> usize {
        self.norms.len() * self.fisher.region_length()
    }

    fn compute_sums(&self, photo: &Photo) -> Result<Vec<f32>> {
        Ok(self.fisher.compute_moments(&self.extract_windows(photo)?)?)
    }

    fn compute_gains(&self, sums: &[f32]) -> Vec<f32> {
        self.fisher.compute_gains(sums, &self.norms)
    }

    fn compute_attribution(
        &self,
        photo: &Photo,
        _: &[f32],
        weights: &[f32],
    ) -> Result<Attribution> {
        let windows = self.extract_windows(photo)?;
        let contributions = self.fisher.compute_attribution(&windows, weights)?;
        Ok(Attribution {
            boxes: windows.boxes().to_vec(),
            contributions,
            ..Default::default()
        })
    }
}
