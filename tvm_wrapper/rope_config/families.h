// What transformers' models fix in their code and not in config.json, by `model_type`.
// tests/python/kernels/test_rope_families.py holds these lists to the installed transformers.
#pragma once

#include <string>
#include <string_view>

namespace ropewalk::families {

// Without a key for it, theta is not 10000.
inline constexpr std::string_view kOwnTheta =
    " apertus apertus1p5 bailing_hybrid bitnet blt blt_global_transformer blt_local_decoder"
    " blt_local_encoder cohere cosmos3_edge csm csm_depth_decoder_model cwm diffusion_gemma dory"
    " dots3_note embedding_gemma2 emu3 emu3_text_model ergo ernie4_5 ernie4_5_moe"
    " ernie4_5_vl_moe evolla exaone flex_olmo fuyu gemma3 gemma3n gemma4 gemma4_unified gpt_oss"
    " gte helium higgs_audio_v2 hy_v3 jina_embeddings_v3 laguna lfm2 lfm2_moe lfm3"
    " liquid_codec_decoder liquid_codec_encoder llama4 longcat_flash mellum mimo_v2_flash"
    " minicpm5_moe minimax minimax_m2 minimax_m3_vl ministral3 mixtral mllama mllama_text_model"
    " modernbert modernbert-decoder molmo3 muse_glimmer_assistant muse_spark neomme nomic_bert"
    " olmo3 openai_privacy_filter paddleocr_vl param2moe pe_audio_encoder pe_audio_video_encoder"
    " pe_video_encoder phimoe qwen2_5_omni qwen2_5_omni_talker qwen2_5_vl qwen2_vl"
    " qwen3_omni_moe qwen3_vl qwen3_vl_moe sarvam_moe smollm3 solar_open t5gemma2"
    " t5gemma2_decoder ultrabert zaya ";

// Without a key for it, only a part of the head turns.
inline constexpr std::string_view kOwnWidth =
    " bamba codegen dots3_note dots3_note_audio_encoder fuyu glm glm4 glm4_moe glm4v_moe"
    " glmasr_encoder gpt_neox gptj laguna mimo_v2_flash mistral4 moonshine moonshine_streaming"
    " nemotron nemotron3_5_transcribe_asr_audio nemotron3_5_transcribe_word_timestamp neomme"
    " persimmon phi qwen3_5 qwen3_5_moe qwen3_next recurrent_gemma stablelm zaya ";

inline constexpr std::string_view kIgnoresRotaryDim = " minimax_m3_vl ";

inline constexpr std::string_view kPairsNeighbours =
    " axk1 axk2 bailing_hybrid blt blt_global_transformer blt_local_decoder blt_local_encoder"
    " blt_patcher codegen cohere cohere2 cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32"
    " deepseek_v4 dots3_note ergo ernie4_5 ernie4_5_moe ernie4_5_vl_moe glm glm4 glm4_moe_lite"
    " glm4v glm_moe_dsa glm_ocr gptj helium hy_v4 hy_v4_vl llama4 longcat_flash mistral4"
    " moonshine moonshine_streaming openai_privacy_filter pe_audio_encoder"
    " pe_audio_video_encoder pe_video_encoder roformer sarvam_mla youtu ";

// In a config with a single dict, the sliding layers are not scaled. Gemma's have a theta of 10000.
inline constexpr std::string_view kGemma3 = " gemma3 gemma3n t5gemma2 t5gemma2_decoder ";
inline constexpr std::string_view kScalesFullLayers = " olmo3 step3p5 ";

// Without a key for it, every fourth layer has no RoPE.
inline constexpr std::string_view kSkipsLayers = " llama4 smollm3 ";

// Without a key for it, those layers have temperature tuning.
inline constexpr std::string_view kTunesTemperature = " llama4 ";

// Without a key for it, the original length is 4096.
inline constexpr std::string_view kPhi3 = " phi3 phi4_multimodal ";

// These have RoPE only where the key has the value, as JSON.
struct Switch {
  std::string_view families;
  const char *key, *value;
};
inline constexpr Switch kSwitches[] = {
    {" esm ", "position_embedding_type", "\"rotary\""},
    {" granitemoehybrid ", "position_embedding_type", "\"rope\""},
    {" seamless_m4t wav2vec2-bert wav2vec2-conformer ", "position_embeddings_type", "\"rotary\""},
    {" zamba2 ", "use_mem_rope", "true"}};

// The orders of Sections, but for the first.
inline constexpr std::string_view kInterleavedAxes =
    " cohere_compass cosmos3_edge hy_v4_vl qwen3_5 qwen3_5_moe qwen3_omni_moe"
    " qwen3_omni_moe_talker qwen3_vl qwen3_vl_moe qwen4 qwen4_exp qwen4_moe ";
inline constexpr std::string_view kSpatialAxesFirst = " ernie4_5_vl_moe ernie4_5_moe_vl ";
inline constexpr std::string_view kAxesSplitPairs = " hunyuan_vl ";

// These turn their values too, learn their frequencies, and turn backwards.
inline constexpr std::string_view kUnsupported = " clvp_encoder mistral_large4 nanochat ";

inline bool Has(std::string_view list, std::string model_type) {
  if (model_type.ends_with("_text")) model_type.resize(model_type.size() - 5);
  return list.find(" " + model_type + " ") != list.npos;
}

}  // namespace ropewalk::families
