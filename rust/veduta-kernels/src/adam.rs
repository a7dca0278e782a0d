//! The Adam optimiser.

/// Optimiser state, with the default decay rates of Kingma and Ba 2015.
pub struct Adam {
    first_moments: Vec<f32>,
    second_moments: Vec<f32>,
    step_count: i32,
}

impl Adam {
    const DECAY_RATES: [f32; 2] = [0.9, 0.999];

    /// Creates the state for `parameter_count` parameters.
    pub fn new(parameter_count: usize) -> Self {
        Self {
            first_moments: vec![0.0; parameter_count],
            second_moments: vec![0.0; parameter_count],
            step_count: 0,
        }
    }

    /// The number of calls to [`Self::step`].
    pub fn step_count(&self) -> i32 {
        self.step_count
    }

    /// Updates each of `parameters` by about `learning_rate`, in the direction opposite to
    /// `gradient`.
    pub fn step(&mut self, parameters: &mut [f32], gradient: &[f32], learning_rate: f32) {
        self.step_count += 1;
        let [first_correction, second_correction] =
            Self::DECAY_RATES.map(|decay| 1.0 - decay.powi(self.step_count));
        let learning_rate = learning_rate * second_correction.sqrt() / first_correction;
        let moments = self.first_moments.iter_mut().zip(&mut self.second_moments);
        for ((parameter, derivative), (first_moment, second_moment)) in
            parameters.iter_mut().zip(gradient).zip(moments)
        {
            *first_moment += (1.0 - Self::DECAY_RATES[0]) * (derivative - *first_moment);
            *second_moment +=
                (1.0 - Self::DECAY_RATES[1]) * (derivative * derivative - *second_moment);
            *parameter -= learning_rate * *first_moment / (second_moment.sqrt() + 1e-12);
        }
    }
}
