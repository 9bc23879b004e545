"""The BuDDI of Davidson et al.: a variational autoencoder with a latent space for each source of variation."""
