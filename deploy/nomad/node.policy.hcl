# The agent reads the authority's certificate, and nothing else.
namespace "holdfast" {
  variables {
    path "holdfast/trust" {
      capabilities = ["read"]
    }
  }
}
